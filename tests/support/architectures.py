"""Tiny models of many transformers architectures, and inputs for them."""

import inspect

import torch
import transformers

VOCABULARY = 96

# A config's setting is replaced if it has one of these names.
_SIZES = {
    32: "hidden_size d_model n_embd dim embed_dim embedding_size hidden_dim projection_dim"
    " word_embed_proj_dim emb_dim pooler_hidden_size image_size",
    48: "intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size"
    " moe_intermediate_size shared_expert_intermediate_size d_inner",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers"
    " num_decoder_layers num_attention_heads n_head n_heads num_heads encoder_attention_heads"
    " decoder_attention_heads num_key_value_heads num_experts_per_tok",
    4: "num_local_experts num_experts n_routed_experts",
    8: "patch_size rotary_dim",
    16: "head_dim d_kv d_head",
    64: "max_position_embeddings n_positions",
    VOCABULARY: "vocab_size decoder_vocab_size",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_TOKENS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")

_SPEECH = {
    "conv_dim": [16, 16],
    "conv_stride": [5, 2],
    "conv_kernel": [10, 3],
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
_STAGES = {"hidden_sizes": [16, 32], "depths": [1, 1]}

# A model class, and the settings that the table above does not give.
ARCHITECTURES = {
    "AlbertForMaskedLM": {},
    "BartForConditionalGeneration": {},
    "BeitModel": {},
    "BertForMaskedLM": {},
    "BloomForCausalLM": {},
    "CLIPModel": {},
    "CohereForCausalLM": {},
    "ConvNextForImageClassification": _STAGES | {"num_stages": 2, "patch_size": 4},
    "DebertaV2ForSequenceClassification": {},
    "Dinov2Model": {},
    "DistilBertForQuestionAnswering": {"hidden_dim": 48},
    "ElectraForTokenClassification": {},
    "FalconForCausalLM": {},
    "GPT2LMHeadModel": {},
    "GPTBigCodeForCausalLM": {},
    "GPTJForCausalLM": {},
    "GPTNeoXForCausalLM": {},
    "Gemma2ForCausalLM": {},
    "Gemma3ForCausalLM": {},
    "GraniteForCausalLM": {},
    "HubertModel": _SPEECH,
    "LlamaForCausalLM": {},
    "M2M100ForConditionalGeneration": {},
    "MPNetModel": {},
    "MambaForCausalLM": {},
    "MarianMTModel": {},
    "MistralForCausalLM": {},
    "MixtralForCausalLM": {},
    "MobileNetV2ForImageClassification": {"depth_multiplier": 0.25, "finegrained_output": False},
    "ModernBertForMaskedLM": {},
    "NomicBertModel": {},
    "OPTForCausalLM": {},
    "Olmo2ForCausalLM": {},
    "PegasusForConditionalGeneration": {},
    "Phi3ForCausalLM": {},
    "PhiForCausalLM": {},
    "Qwen2ForCausalLM": {},
    "Qwen3ForCausalLM": {},
    "Qwen3MoeForCausalLM": {},
    "ResNetForImageClassification": _STAGES,
    "RobertaForSequenceClassification": {},
    "SiglipVisionModel": {},
    "StableLmForCausalLM": {},
    "Starcoder2ForCausalLM": {},
    "SwinModel": {"depths": [1, 1], "num_heads": [2, 2], "window_size": 2, "patch_size": 4},
    "T5ForConditionalGeneration": {},
    "ViTForImageClassification": {},
    "Wav2Vec2ForCTC": _SPEECH,
    "WhisperForConditionalGeneration": {
        "max_source_positions": 12,
        "begin_suppress_tokens": None,
    },
    "XLMRobertaModel": {},
}


def small_settings(config):
    fields = inspect.signature(type(config)).parameters
    present = {name: value for name, value in vars(config).items() if name in fields}
    settings = {name: _SMALL[name] for name in present if name in _SMALL}
    settings |= {name: 1 for name in _TOKENS if name in present}
    for name, value in present.items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = {"model_type": value.model_type, **small_settings(value)}
    return settings


def build(architecture, **changes):
    """In eval mode. No bias or norm keeps the value that a fresh model would have."""
    cls = getattr(transformers, architecture)
    settings = small_settings(cls.config_class()) | ARCHITECTURES.get(architecture, {}) | changes
    model = cls(cls.config_class(**settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.02)
    return model.eval()


def inputs_for(model, batch=2, length=7):
    generator = torch.Generator().manual_seed(length)
    takes = inspect.signature(model.forward).parameters
    tokens = torch.randint(3, VOCABULARY, (batch, length), generator=generator)
    shapes = {
        "pixel_values": (3, 32, 32),
        "input_values": (60 * length,),
        "input_features": (80, 24),
    }
    inputs = {
        name: torch.randn(batch, *shape, generator=generator).to(model.dtype)
        for name, shape in shapes.items()
        if name in takes
    }
    inputs |= {name: tokens for name in ("input_ids", "decoder_input_ids") if name in takes}
    return inputs
