"""Seeded calls of torch's products, with odd operands and mistakes, to compare with stock.

Values are small whole numbers, so that every precision gives the same result.
"""

import random
import warnings

import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._pytree import tree_map_only


class Doubled(torch.Tensor):
    """Stands for twice what its memory holds."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function.__name__ not in ("__get__", "dim", "size"):
                args, kwargs = tree_map_only(cls, lambda x: x * 2, (args, kwargs))
            return function(*args, **(kwargs or {}))


def _to_meta(x):
    return x.to("meta")


ODDITIES = [
    lambda x: x.as_subclass(Doubled),
    lambda x: x.to_sparse(),
    lambda x: x.to_sparse_csr(),
    lambda x: x.to_mkldnn(),
    lambda x: torch.nested.as_nested_tensor(list(x)),
    lambda x: torch.nested.as_nested_tensor(list(x), layout=torch.jagged),
    _to_meta,
    lambda x: x.double(),
    lambda x: x.long(),
    lambda x: x.bool(),
    lambda x: x.to(torch.float8_e4m3fn),
    lambda x: torch.complex(x.float(), x.float()).conj(),
    lambda x: torch._neg_view(x),
    lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype),
    lambda x: x.float().numpy(),
    lambda x: 2.0,
    lambda x: None,
]
RESHAPES = [
    lambda x: x[None],
    lambda x: x[0],
    lambda x: x[:1],
    lambda x: x[..., :1],
    lambda x: x[..., :0],
    lambda x: x[:0],
    lambda x: torch.cat([x, x]),
    lambda x: torch.stack([x, x]),
    lambda x: x.flatten()[0],
    lambda x: x[:1].expand_as(x),
    lambda x: x.mT.contiguous().mT,
    lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    lambda x: x.movedim(-2, 0).contiguous().movedim(0, -2),
    lambda x: x.repeat_interleave(2, -1)[..., ::2],
]


def _sum(name, addend, a, b):
    def make(draw):
        factors = [1, 1, 1, 0, -2, 0.5, True, 1j, torch.tensor(2.0)]
        options = {key: draw.choice(factors) for key in ("alpha", "beta") if draw.random() < 0.4}
        shapes = [addend[draw.randrange(len(addend) + 1) :], a, b]
        return lambda *x: getattr(torch, name)(*x, **options), shapes

    return make


def _convolution(axes, transposed):
    def make(draw):
        options = {
            "stride": [1, 2, [2], (1, 2), 0, ()],
            "padding": [1, [1], 9, -1, "same", "valid", "full"],
            "dilation": [2, (1, 2, 1), -1],
            "groups": [1, 1, 2, 0],
            **({"output_padding": [1, 2, -1]} if transposed else {}),
        }
        options = {k: draw.choice(v) for k, v in options.items() if draw.random() < 0.25}
        function = getattr(F, f"conv{'_transpose' * transposed}{axes}d")
        outputs = "k" if options.get("groups") == 2 and not transposed else "n"
        weight = ("kn" if transposed else outputs + "k") + draw.choice("12") * axes
        return lambda *x: function(*x, **options), ["bk" + "343"[:axes], weight, outputs]

    return make


def _attention(draw):
    options = {
        "is_causal": [True],
        "scale": [0.0, -0.5, 2],
        "enable_gqa": [True],
        "dropout_p": [1.0, -0.5, 1.5],
    }
    options = {k: draw.choice(v) for k, v in options.items() if draw.random() < 0.15}
    if "is_causal" in options and options.get("scale", 1) <= 0:
        del options["scale"]  # Stock would scale the mask too.
    mask = draw.choice(
        [
            lambda x: None,
            lambda x: x,
            lambda x: x,
            lambda x: x > 0,
            lambda x: x.half(),
            lambda x: causal_upper_left(*x.shape[-2:]),
            lambda x: causal_lower_right(*x.shape[-2:]),
        ]
    )
    by_name = draw.random() < 0.5

    def attend(query, key, value, given):
        operands = query, key, value, given
        if any(type(x) is torch.Tensor and x._is_zerotensor() for x in operands):
            return None  # Stock would read unfilled memory.
        if Doubled not in map(type, operands) and type(given) is torch.Tensor and given.dim() > 1:
            given = mask(given)
        masks = ((), {"attn_mask": given}) if by_name else ((given,), {})
        return F.scaled_dot_product_attention(query, key, value, *masks[0], **masks[1], **options)

    return attend, ["b2mk", "b2nk", draw.choice(["b2nk", "b2n3"]), draw.choice(["mn", "b1mn"])]


def _einsum(draw):
    terms = ["".join(draw.sample("bmnk", draw.randint(1, 3))) for _ in range(2)]
    letters = sorted(set("".join(terms)))
    result = "".join(draw.sample(letters, draw.randint(0, len(letters))))
    left = ",".join(draw.choice(["", "", "", "", "...", "...", ". .."]) + term for term in terms)
    equation = left + draw.choice(["", "->" + result, "->" + result, "->..." + result, "- >"])
    return lambda *x: torch.einsum(equation, *x), terms


def _tensordot(draw):
    dims = draw.choice(
        [0, 1, 1, 2, -1, ([1], [0]), ([-1], [0]), ([1, 1], [0, 0]), ([], []), ([1.0], [0]), "1"]
    )
    return lambda a, b: torch.tensordot(a, b, dims), ["mk", "kn"]


def _fixed(function, *shapes):
    return lambda draw: (function, [draw.choice(shape.split()) for shape in shapes])


CALLS = {
    "linear": _fixed(F.linear, "mk bmk k", "nk nk k", "n n mn 1 bmn"),
    "matmul": _fixed(lambda a, b: a @ b, "mk bmk k", "kn bkn k"),
    "reflected": _fixed(lambda a, b: torch.Tensor.__rmatmul__(b, a), "mk bmk k", "kn bkn k"),
    "mm": _fixed(torch.mm, "mk", "kn"),
    "numpy_names": _fixed(lambda a, b: torch.mm(mat2=b, x=a), "kk", "kk"),
    "bmm": _fixed(torch.bmm, "bmk", "bkn"),
    "mv": _fixed(torch.mv, "mk", "k"),
    "dot": _fixed(torch.dot, "k", "k"),
    "vdot": _fixed(torch.vdot, "k", "k"),
    "addmm": _sum("addmm", "mn", "mk", "kn"),
    "baddbmm": _sum("baddbmm", "bmn", "bmk", "bkn"),
    "addbmm": _sum("addbmm", "mn", "bmk", "bkn"),
    "addmv": _sum("addmv", "m", "mk", "k"),
    "in_place": _fixed(lambda c, a, b: c.clone().addmm_(a, b), "mn", "mk", "kn"),
    "out": _fixed(lambda c, a, b: torch.mm(a, b, out=c.clone()), "mn", "mk", "kn"),
    "einsum": _einsum,
    "tensordot": _tensordot,
    "attention": _attention,
    **{f"conv{n}d": _convolution(n, False) for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": _convolution(n, True) for n in (1, 2, 3)},
}


def cases(name, dtype, count):
    """Yields functions without arguments, each with a description."""
    for seed in range(count):
        draw, generator = random.Random(f"{name} {seed}"), torch.Generator().manual_seed(seed)
        function, shapes = CALLS[name](draw)
        sizes = {letter: draw.choice([1, 2, 2, 3, 4]) for letter in "bmnk"}
        shapes = [[sizes.get(x) or int(x) for x in shape] for shape in shapes]
        operands = [torch.randint(-1, 2, s, generator=generator).to(dtype) for s in shapes]
        change = draw.choice(draw.choice([ODDITIES, RESHAPES, RESHAPES, [lambda x: x]]))
        chosen = draw.sample(range(len(operands)), draw.choice([1, 1, 2, len(operands)]))
        if change is _to_meta:  # Beside CPU tensors, stock would return unfilled memory.
            chosen = range(len(operands))
        changed = outcome(_changed, operands, change, chosen)
        if not isinstance(changed, Exception):
            yield (
                (lambda f=function, x=changed: f(*x)),
                f"{name}, seed {seed}, line {change.__code__.co_firstlineno}",
            )


def _changed(operands, change, chosen):
    return [change(x) if at in chosen else x for at, x in enumerate(operands)]


def outcome(function, *arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return function(*arguments)
        except Exception as error:
            return error


def _values(tensor):
    if tensor.is_nested:
        return [_values(part) for part in tensor.unbind()]
    dense = tensor.to_dense()  # A cast of a lazy zero tensor would hold garbage.
    return (torch.zeros(dense.shape) if dense._is_zerotensor() else dense).to(torch.complex128)


def assert_agrees(ours, stock, case, tolerance=0.0):
    """The same kind of error, or the same values, in memory that allows the same views."""
    if "transpose" in case and isinstance(ours, RuntimeError) and "too small" in str(ours):
        # Some of stock's kernels refuse an output without pixels, and others return it.
        assert isinstance(stock, RuntimeError) or stock.numel() == 0, case
        return
    assert type(ours) is type(stock), f"{case}: {ours!r}, but stock gives {stock!r}"
    if not isinstance(stock, torch.Tensor):
        return
    assert (ours.layout, ours.device) == (stock.layout, stock.device), case
    if not stock.is_meta:
        torch.testing.assert_close(
            _values(ours), _values(stock), rtol=0, atol=tolerance, equal_nan=True, msg=case
        )
    if stock.layout == torch.strided and not stock.is_nested and stock.numel():
        strides = [
            [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1]
            for x in (ours, stock)
        ]
        assert strides[0] == strides[1] or (ours.is_contiguous() and "attention" not in case), case
