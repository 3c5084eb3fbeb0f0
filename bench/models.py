"""The models that the benchmarks share, from the Hugging Face Hub or, for --tiny, made here."""

from typing import NamedTuple

import torch
import tqdm
import transformers
from torch import Tensor, nn

from mixprec._hf.examples import reference_text

tqdm.tqdm.monitor_interval = 0  # Its thread would keep accelerate()'s overrides in place.
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

TINY_VOCABULARY = 64
_TINY_TEXT = {
    "vocab_size": TINY_VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_TINY_SIZES = {
    "resnet": {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]},
    "vit": _TINY_TEXT | {"image_size": 28, "patch_size": 7},
    "t5": _TINY_TEXT | {"decoder_start_token_id": 0, "num_decoder_layers": 1},
    "whisper": {
        **{"d_model": 32, "num_mel_bins": 80, "max_source_positions": 10},
        **{f"{x}_{y}": 1 for x in ("encoder", "decoder") for y in ("layers", "attention_heads")},
    },
}


class Model(NamedTuple):
    hub_name: str
    model_type: str
    task: str = ""  # AutoModelFor..., or else AutoModel

    def load(self, tiny: bool) -> nn.Module:
        loader = getattr(transformers, f"AutoModelFor{self.task}".removesuffix("For"))
        if not tiny:
            return loader.from_pretrained(self.hub_name, dtype=torch.float32)
        sizes = _TINY_SIZES.get(self.model_type, _TINY_TEXT)
        return loader.from_config(
            transformers.AutoConfig.for_model(self.model_type, **sizes)
        ).eval()

    def tokens(self, rows: int, length: int, tiny: bool, text: str | None = None) -> Tensor:
        """Real text, since the speed of some kernels depends on their values."""
        if tiny:
            return torch.randint(TINY_VOCABULARY, (rows, 8))
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.hub_name)
        ids = tokenizer(reference_text() if text is None else text, verbose=False).input_ids
        if len(ids) < rows * length:
            raise SystemExit(f"error: the text has {len(ids)} tokens of the {rows * length} needed")
        return torch.tensor(ids[: rows * length]).view(rows, length)

    def padded(self, rows: int, length: int, tiny: bool) -> tuple[Tensor, Tensor]:
        """Tokens and their mask. The texts fill from all of their row to a quarter of it."""
        tokens = self.tokens(rows, length, tiny)
        lengths = torch.linspace(1, 0.25, rows) * tokens.shape[1]
        mask = (torch.arange(tokens.shape[1]) < lengths[:, None]).long()
        return tokens * mask, mask


DISTILBERT = Model("distilbert/distilbert-base-uncased", "distilbert", "SequenceClassification")
GPT2 = Model("openai-community/gpt2", "gpt2", "CausalLM")
SMOLLM2 = Model("HuggingFaceTB/SmolLM2-135M-Instruct", "llama", "CausalLM")
RESNET50 = Model("microsoft/resnet-50", "resnet", "ImageClassification")
VIT = Model("google/vit-base-patch16-224", "vit", "ImageClassification")
FLAN_T5 = Model("google/flan-t5-base", "t5", "Seq2SeqLM")
WHISPER = Model("openai/whisper-base", "whisper", "SpeechSeq2Seq")
ENCODERS = {
    "MiniLM-L6": Model("sentence-transformers/all-MiniLM-L6-v2", "bert"),
    "BERT-base": Model("google-bert/bert-base-uncased", "bert"),
}
LANGUAGE_MODELS = {"GPT-2": GPT2, "SmolLM2-135M": SMOLLM2}


def images(count: int, side: int, tiny: bool, channels: int = 3) -> Tensor:
    return torch.randn(2, channels, 28, 28) if tiny else torch.randn(count, channels, side, side)
