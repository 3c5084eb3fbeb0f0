"""Paddle's operator names, and the torch operators that do the same work."""

from collections.abc import Collection

_INTERPOLATIONS = ("linear", "nearest", "bilinear", "bicubic", "trilinear")
_ATTENTION = "scaled_dot_product_attention multi_head_attention_forward"

# A name that is not here is the same in torch.
TORCH_NAMES = {
    **dict.fromkeys(("matmul", "matmul_v2"), "matmul mm linear"),
    **dict.fromkeys(("linear_v2", "fused_gemm_epilogue", "fused_feedforward"), "linear"),
    **dict.fromkeys(("flash_attn", "fused_attention"), _ATTENTION),
    "mul": "mm",  # A matrix product: the elementwise one is elementwise_mul.
    "conv2d": "conv1d conv2d",
    "depthwise_conv2d": "conv2d",
    "conv2d_transpose": "conv_transpose1d conv_transpose2d",
    "conv3d_transpose": "conv_transpose3d",
    **{f"elementwise_{name}": name for name in ("add", "sub", "mul", "div", "pow")},
    "elementwise_max": "maximum",
    "elementwise_min": "minimum",
    "scale": "mul",
    "sum": "add",  # Of a list of tensors: the reduction is reduce_sum.
    "greater_than": "gt",
    "greater_equal": "ge",
    "less_than": "lt",
    "less_equal": "le",
    "equal": "eq",
    "not_equal": "ne",
    "flatten_contiguous_range": "flatten",
    "reshape2": "reshape",
    "transpose2": "permute transpose",
    "squeeze2": "squeeze",
    "unsqueeze2": "unsqueeze",
    "expand_v2": "expand",
    "concat": "cat",
    "top_k_v2": "topk",
    **{f"reduce_{name}": name for name in ("sum", "mean", "prod")},
    "reduce_max": "amax",
    "reduce_min": "amin",
    **dict.fromkeys(("p_norm", "pnorm"), "norm linalg_vector_norm"),
    "frobenius_norm": "linalg_matrix_norm",
    "sync_batch_norm": "batch_norm",
    "pool2d": "max_pool2d avg_pool2d adaptive_avg_pool2d",
    "max_pool2d_with_index": "max_pool2d_with_indices",
    **dict.fromkeys(("lookup_table", "lookup_table_v2"), "embedding"),
    **dict.fromkeys(("softmax_with_cross_entropy", "cross_entropy2"), "cross_entropy"),
    "c_softmax_with_cross_entropy": "cross_entropy",
    "sigmoid_cross_entropy_with_logits": "binary_cross_entropy_with_logits",
    **dict.fromkeys(("bce_loss", "log_loss"), "binary_cross_entropy"),
    "kldiv_loss": "kl_div",
    **{f"{mode}_interp_v2": "interpolate" for mode in _INTERPOLATIONS},
    "tanh_shrink": "tanhshrink",
    "scatter": "index_copy index_add",
    # On Paddle's default lists, with no counterpart for a torch model to call.
    "fused_rotary_position_embedding": "",
    "fake_quantize_dequantize_abs_max": "",
    "fake_quantize_dequantize_moving_average_abs_max": "",
    "hsigmoid_loss": "",
    "margin_cross_entropy": "",
    "c_softmax_with_multi_label_cross_entropy": "",
}

# What follows its inputs' dtype, unless level OD or use_promote=False says otherwise.
PROMOTING = {
    *("add", "sub", "mul", "div", "maximum", "minimum", "cat", "stack", "mean"),
    *("relu", "gelu", "silu", "sigmoid", "tanh", "dropout", "batch_norm"),
    *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d"),
}


def translate(argument: str, names: Collection[str] | None) -> set[str]:
    if names is None:
        return set()
    if not isinstance(names, (set, frozenset, list, tuple)) or not all(
        isinstance(name, str) for name in names
    ):
        raise TypeError(f"{argument} must be a set, list or tuple of names, got {names!r}")
    return set(" ".join([TORCH_NAMES.get(name, str(name)) for name in names]).split())
