"""Peers that run a whole model in an engine of their own, set up as their own guides say."""

import contextlib
import itertools
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from mixprec import _C

_INPUTS = ("input_ids", "attention_mask")
# transformers' names of a Llama's weights, and llama.cpp's.
_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
}


def refuse_isa_limit(peer: str) -> None:
    if "ONEDNN_MAX_CPU_ISA" in os.environ:
        raise SystemExit(f"error: {peer} cannot be held to an instruction set")


def onnx_session(model: bytes | Path) -> Any:
    import onnxruntime

    refuse_isa_limit("onnxruntime")
    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    # Each session has its own pool, which would spin while the next one runs.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, settings)


class _HiddenStates(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.encoder(ids, mask)[0]


@contextlib.contextmanager
def _exported(encoder: nn.Module, ids: Tensor, mask: Tensor) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = Path(folder, "model.onnx")
        torch.onnx.export(
            _HiddenStates(encoder).eval(),
            (ids, mask),
            path,
            input_names=list(_INPUTS),
            dynamic_axes={name: {0: "batch", 1: "length"} for name in _INPUTS},
            opset_version=17,
            dynamo=False,
        )
        yield path


def _as_encoder(run: Callable[[dict[str, Any]], Any]) -> Callable[..., tuple[Tensor]]:
    return lambda ids, mask: (
        torch.from_numpy(run(dict(zip(_INPUTS, (ids.numpy(), mask.numpy()), strict=True)))[0]),
    )


def onnxruntime_encoder(encoder: nn.Module, ids: Tensor, mask: Tensor) -> Callable[..., Any]:
    """Its transformer fusions and dynamic int8. Without VNNI, 8-bit weights would saturate."""
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    config = encoder.config
    encoder.set_attn_implementation("eager")  # Its fusion knows that form.
    with _exported(encoder, ids, mask) as path:
        fused = optimize_model(str(path), "bert", config.num_attention_heads, config.hidden_size)
        if fused.get_fused_operator_statistics()["Attention"] != config.num_hidden_layers:
            raise SystemExit("error: onnxruntime did not fuse attention, so it is no fair peer")
        fused.save_model_to_file(str(path))
        quantize_dynamic(
            path,
            path.with_stem("int8"),
            per_channel=True,
            reduce_range=not {"avx512_vnni", "avx_vnni"} & _C.cpu()[1],
            extra_options={"DefaultTensorType": TensorProto.FLOAT},
        )
        session = onnx_session(path.with_stem("int8"))
    return _as_encoder(lambda inputs: session.run(None, inputs))


def openvino_encoder(encoder: nn.Module, ids: Tensor, mask: Tensor) -> Callable[..., Any]:
    """In its default precision: bf16 on a CPU that has it, and otherwise fp32."""
    refuse_isa_limit("OpenVINO")
    sys.modules["openvino_telemetry"] = None  # It then uses a stub that sends nothing.
    import openvino

    with _exported(encoder, ids, mask) as path:
        settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "PERFORMANCE_HINT": "LATENCY"}
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return _as_encoder(lambda inputs: request.infer(inputs, share_outputs=True))


def _write_gguf(model: nn.Module, kind: str, path: Path) -> None:
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # It rotates neighbouring features.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        for ours, theirs in _GGUF_NAMES.items():
            name = name.replace(ours, theirs)
        values = weight.detach().numpy()
        if values.ndim == 1:
            writer.add_tensor(name, values)
        else:
            own = gguf.GGMLQuantizationType["Q8_0" if len(values) == config.vocab_size else kind]
            writer.add_tensor(name, gguf.quantize(values, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_generator(kind: str, model: nn.Module, example: Tensor) -> Any:
    """A Llama with a greedy ``generate``. Its embedding and head are Q8_0 in any case."""
    import llama_cpp

    refuse_isa_limit("llama.cpp")
    threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        _write_gguf(model, kind, path := Path(folder, "model.gguf"))
        llama = llama_cpp.Llama(
            str(path),
            n_ctx=1024,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=True,  # as in llama.cpp's own programs
            verbose=False,
        )

    def generate(prompt: Tensor, max_new_tokens: int, **_: Any) -> Tensor:
        llama.reset()  # Or it would reuse the last prompt's cache.
        tokens = llama.generate(prompt[0].tolist(), temp=0.0)
        return torch.tensor([[*prompt[0].tolist(), *itertools.islice(tokens, max_new_tokens)]])

    with torch.no_grad():
        likely = model(example).logits[0, -1].topk(3).indices
    if generate(example, 1)[0, -1] not in likely:
        raise SystemExit("error: llama.cpp does not continue the prompt as the model does")
    return SimpleNamespace(generate=generate)
