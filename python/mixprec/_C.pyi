from collections.abc import Sequence

from torch import Tensor, dtype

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
def scratch_bytes() -> int: ...
def cast(
    source: Tensor, target: Tensor, scale: Tensor | None, encodes: bool, threads: int, /
) -> float: ...
def amax(values: Tensor, threads: int, /) -> float: ...
def note_amax(history: Tensor, row: int, values: Tensor, threads: int, /) -> None: ...
def roll_history(history: Tensor, /) -> None: ...
def column_sums(matrix: Tensor, threads: int, /) -> Tensor: ...
def linear_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    input_scale: Tensor | None,
    weight_scale: Tensor | None,
    history: Tensor | None,
    settings: Sequence[int],
    output_dtype: dtype,
    copies: bool,
    threads: int,
    /,
) -> tuple[Tensor, Tensor | None, tuple[float, float]]: ...
def linear_backward(
    gradient: Tensor,
    input: Tensor | None,
    weight: Tensor,
    scales: tuple[float, float] | None,
    history: Tensor | None,
    settings: Sequence[int],
    input_gradient: Tensor | None,
    weight_gradient: Tensor | None,
    threads: int,
    /,
) -> None: ...

_Operand = tuple[Tensor, int, float]
_ConvOptions = tuple[Sequence[int], Sequence[int], Sequence[int], int, bool]

def choose_scale(
    values: Tensor,
    role: int,
    settings: Sequence[int],
    history: Tensor | None,
    scale: Tensor | None,
    copy: Tensor | None,
    threads: int,
    /,
) -> float: ...
def cast_in_blocks(
    source: Tensor,
    target: Tensor,
    scales: Tensor | None,
    block_rows: int,
    block_cols: int,
    format: int,
    power_of_two: bool,
    threads: int,
    /,
) -> None: ...
def matmul(
    a: _Operand,
    b: _Operand,
    bias: Tensor | None,
    output: Tensor,
    scale: float,
    exact: bool,
    threads: int,
    /,
) -> None: ...
def conv_forward(
    first: _Operand,
    second: _Operand,
    bias: Tensor | None,
    result: Tensor,
    options: _ConvOptions,
    exact: bool,
    threads: int,
    /,
) -> None: ...

conv_input_gradient = conv_forward
conv_weight_gradient = conv_forward

_Scheme = tuple[int, float, int, int, int]

def round_to_int8(weight: Tensor, codes: Tensor, scales: Tensor, threads: int, /) -> None: ...
def int8_matmul(rows: Tensor, columns: Tensor, sums: Tensor, threads: int, /) -> None: ...
def int8_linear(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    scheme: _Scheme,
    output_dtype: dtype,
    threads: int,
    /,
) -> Tensor: ...
def int8_convolution(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    scheme: _Scheme,
    result: Tensor,
    options: _ConvOptions,
    threads: int,
    /,
) -> None: ...
def widened_linear(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    scheme: _Scheme,
    output_dtype: dtype,
    exact: bool,
    threads: int,
    /,
) -> Tensor: ...
def widened_linear_gradient(
    gradient: Tensor,
    codes: Tensor,
    scales: Tensor,
    scheme: _Scheme,
    output_dtype: dtype,
    threads: int,
    /,
) -> Tensor: ...
def widened_convolution(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    scheme: _Scheme,
    result: Tensor,
    transposed: bool,
    options: _ConvOptions,
    exact: bool,
    threads: int,
    /,
) -> None: ...

_Update = tuple[
    Tensor, Tensor | None, Tensor, Tensor | None, Tensor | None, Tensor | None, int, Sequence[float]
]

def prefer_huge_pages(untouched: Tensor, /) -> None: ...
def update(rule: int, updates: Sequence[_Update], threads: int, /) -> None: ...
