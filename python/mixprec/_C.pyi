from collections.abc import Callable, Sequence

from torch import Tensor, dtype

POOL_ENTRY: str

def cpu() -> tuple[str, set[str], int]: ...
def listed_l2_bytes(folder: str, /) -> int: ...
def rank_backends(
    vendor: str, features: set[str], core: str = ..., left_out: dict[str, str] = ...
) -> list[tuple[str, bool, str]]: ...
def built_in_backends() -> list[tuple[str, bool, str]]: ...
def usable_backends() -> list[tuple[str, str]]: ...
def current_backend() -> str: ...
def select_backend(name: str, chooser: str = ...) -> None: ...
def backend_chooser() -> str: ...
def load_plugin(path: bytes, ranks_first: bool, /) -> str: ...
def own_entries(backend: str, /) -> list[str]: ...
def verify_entry(backend: str, entry: str, thorough: bool, /) -> list[str]: ...
def self_check_failures(backend: str, /) -> list[str] | None: ...
def take_traces(keep_listing: bool, /) -> list[tuple[str, str, str, float]]: ...
def plan(
    backend: str,
    sizes: Sequence[int],
    transposed: Sequence[bool],
    int8: bool,
    threads: int,
    l2_bytes: int,
    /,
) -> dict[str, object]: ...
def recycle_with(function: Callable[[Tensor], None], least_bytes: int, /) -> None: ...
def scratch_bytes() -> int: ...
def cast(
    source: Tensor, target: Tensor, scale: Tensor | None, encodes: bool, threads: int, /
) -> float: ...
def amax(values: Tensor, threads: int, /) -> float: ...
def note_amax(history: Tensor, row: int, values: Tensor, threads: int, /) -> None: ...
def roll_history(history: Tensor, /) -> None: ...
def channel_sums(values: Tensor, threads: int, /) -> Tensor: ...
def cast_in_blocks(
    source: Tensor,
    target: Tensor,
    scales: Tensor,
    block_rows: int,
    format: int,
    power_of_two: bool,
    threads: int,
    /,
) -> None: ...

_Scales = tuple[float, float]
_BlockOptions = tuple[int, bool] | None
_ConvOptions = tuple[Sequence[int], Sequence[int], Sequence[int], int, bool]

def linear_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    input_scale: Tensor | None,
    weight_scale: Tensor | None,
    history: Tensor | None,
    settings: Sequence[int],
    variant: _BlockOptions | int,
    output_dtype: dtype,
    copies: bool,
    threads: int,
    /,
) -> tuple[Tensor, Tensor | None, _Scales]: ...
def linear_backward(
    gradient: Tensor,
    input: Tensor | None,
    weight: Tensor,
    scales: _Scales | None,
    history: Tensor | None,
    settings: Sequence[int],
    variant: _BlockOptions | int,
    input_gradient: Tensor | None,
    weight_gradient: Tensor | None,
    for_bias: bool,
    threads: int,
    /,
) -> Tensor | None: ...
def matmul(
    a: Tensor,
    b: Tensor,
    format: int,
    bias: Tensor | None,
    output: Tensor,
    scale: float,
    exact: bool,
    threads: int,
    /,
) -> None: ...
def matmul_forward(
    input: Tensor,
    weight: Tensor,
    input_scale: Tensor | None,
    weight_scale: Tensor | None,
    history: Tensor | None,
    settings: Sequence[int],
    output: Tensor,
    copy: Tensor | None,
    threads: int,
    /,
) -> _Scales: ...
def matmul_backward(
    gradient: Tensor,
    input: Tensor | None,
    weight: Tensor,
    scales: _Scales | None,
    history: Tensor | None,
    settings: Sequence[int],
    input_gradient: Tensor | None,
    weight_gradient: Tensor | None,
    threads: int,
    /,
) -> None: ...
def conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    input_scale: Tensor | None,
    weight_scale: Tensor | None,
    history: Tensor | None,
    settings: Sequence[int],
    options: _ConvOptions,
    transposed: bool,
    output: Tensor,
    copy: Tensor | None,
    threads: int,
    /,
) -> _Scales: ...
def conv_backward(
    gradient: Tensor,
    input: Tensor | None,
    weight: Tensor,
    scales: _Scales | None,
    history: Tensor | None,
    settings: Sequence[int],
    options: _ConvOptions,
    transposed: bool,
    input_shape: Sequence[int],
    input_gradient: Tensor | None,
    weight_gradient: Tensor | None,
    for_bias: bool,
    threads: int,
    /,
) -> Tensor | None: ...

_Scheme = tuple[int, float, int, int, int]

class CheckedWeight: ...

def round_to_int8(weight: Tensor, codes: Tensor, scales: Tensor, threads: int, /) -> None: ...
def round_to_int4(
    weight: Tensor,
    importance: Tensor | None,
    group_size: int,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor,
    errors: Tensor,
    threads: int,
    /,
) -> None: ...
def decode_int4(
    codes: Tensor, scales: Tensor, group_size: int, result: Tensor, threads: int, /
) -> None: ...
def grouped_forward(
    input: Tensor,
    weight: Tensor,
    indices: Tensor,
    settings: Sequence[int],
    variant: tuple[int, bool] | int | None,
    result: Tensor,
    threads: int,
    /,
) -> None: ...
def grouped_backward(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    indices: Tensor,
    settings: Sequence[int],
    variant: tuple[int, bool] | int | None,
    input_gradient: Tensor | None,
    weight_gradient: Tensor | None,
    threads: int,
    /,
) -> None: ...
def grouped_frozen(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    scheme: _Scheme,
    plain_shape: Sequence[int],
    experts: int,
    indices: Tensor,
    backward: bool,
    result: Tensor,
    exact: bool,
    threads: int,
    /,
) -> None: ...
def pack_codes(plain: Tensor, packed: Tensor, threads: int, /) -> None: ...
def unpack_codes(packed: Tensor, plain: Tensor, threads: int, /) -> None: ...
def int8_matmul(rows: Tensor, columns: Tensor, sums: Tensor, threads: int, /) -> None: ...
def frozen_linear(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    scheme: _Scheme,
    plain_shape: Sequence[int],
    checked: CheckedWeight | None,
    output_dtype: dtype,
    exact: bool,
    threads: int,
    /,
) -> Tensor: ...
def frozen_linear_gradient(
    gradient: Tensor,
    codes: Tensor,
    scales: Tensor,
    block: tuple[int, int],
    plain_shape: Sequence[int],
    rotates: bool,
    output_dtype: dtype,
    threads: int,
    /,
) -> Tensor: ...
def frozen_convolution(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    scheme: _Scheme,
    plain_shape: Sequence[int],
    is_integer: bool,
    result: Tensor,
    transposed: bool,
    options: _ConvOptions,
    exact: bool,
    threads: int,
    /,
) -> None: ...

_Moment = Tensor | tuple[Tensor, Tensor] | None
_Update = tuple[
    Tensor, Tensor | None, Tensor, _Moment, _Moment, Tensor | None, int, Sequence[float]
]

class Instruction: ...

# A view is given by its index.
_Formula = tuple[int, Sequence[int], Sequence[tuple[int, int, float]]]

def pointwise_instruction(formula: _Formula, /) -> Instruction: ...
def layer_instruction(
    input: int,
    weight: int,
    bias: int | None,
    conv: tuple[object, ...] | None,
    frozen: tuple[object, ...] | None,
    format: int,
    exact: bool,
    key: int | None,
    formula: _Formula,
    /,
) -> Instruction: ...
def norm_instruction(
    input: int, centres: bool, eps: float, codes: tuple[int, object] | None, formula: _Formula, /
) -> Instruction: ...
def lookup_instruction(indices: int, table: int, result: int, /) -> Instruction: ...
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    result: Tensor,
    scale: float | None,
    causal: bool,
    format: int,
    dropout: tuple[float, int] | None,
    logsumexp: Tensor | None,
    threads: int,
    /,
) -> None: ...
def attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    gradient: Tensor,
    scale: float | None,
    causal: bool,
    format: int,
    dropout: tuple[float, int] | None,
    found: Sequence[Tensor],
    exact: bool,
    threads: int,
    /,
) -> None: ...
def attention_instruction(
    query: int,
    key: int,
    value: int,
    result: int,
    mask: int | None,
    scale: float | None,
    cap: float,
    causal: bool,
    format: int,
    may_round: bool,
    /,
) -> Instruction: ...

class Program:
    def __init__(
        self,
        tensors: int,
        guarded: int,
        views: Sequence[tuple[object, ...]],
        instructions: Sequence[Instruction],
        /,
    ) -> None: ...
    def run(
        self,
        parameters: Sequence[int],
        tensors: tuple[Tensor, ...],
        like: Tensor,
        exact: bool,
        threads: int,
        seconds: list[float] | None,
        /,
    ) -> int | None: ...

def entries_hold(entries: tuple[object, ...], absent: object, /) -> bool: ...
def lookups_hold(lookups: tuple[object, ...], /) -> bool: ...
def owners_hold(owners: tuple[object, ...], /) -> bool: ...
def evaluate(
    terms: Sequence[tuple[int, int, float]],
    operands: Sequence[Tensor],
    result: Tensor,
    threads: int,
    /,
) -> None: ...
def sum_batch(
    input: Tensor,
    other: Tensor | None,
    gate: Tensor | None,
    result: Tensor | None,
    centres: Tensor,
    sums: Tensor,
    threads: int,
    /,
) -> None: ...
def scale_batch(
    input: Tensor,
    other: Tensor | None,
    gate: Tensor | None,
    result: Tensor,
    vectors: Tensor,
    has_relu: bool,
    threads: int,
    /,
) -> None: ...
def dropout(
    input: Tensor,
    residual: Tensor | None,
    result: Tensor,
    probability: float,
    seed: int,
    threads: int,
    /,
) -> None: ...
def norm_forward(
    normalized: Tensor,
    factors: Tensor,
    weight: Tensor | None,
    centres: bool,
    input: Tensor,
    bias: Tensor | None,
    epsilon: float,
    result: Tensor,
    threads: int,
    /,
) -> None: ...
def norm_backward(
    normalized: Tensor,
    factors: Tensor,
    weight: Tensor | None,
    centres: bool,
    gradient: Tensor,
    input_gradient: Tensor,
    totals: Tensor,
    threads: int,
    /,
) -> None: ...
def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    ignored: int,
    smoothing: float,
    losses: Tensor,
    weights: Tensor | None,
    gradient: Tensor | None,
    threads: int,
    /,
) -> None: ...
def recode_moment(
    values: Tensor, codes: tuple[Tensor, Tensor], is_signed: bool, encodes: bool, /
) -> None: ...
def prefer_huge_pages(untouched: Tensor, /) -> None: ...

class CheckedUpdate: ...

def update(
    rule: int, updates: Sequence[_Update], threads: int, checked: Sequence[CheckedUpdate] = (), /
) -> None: ...
