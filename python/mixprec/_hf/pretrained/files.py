"""Finding a checkpoint's files, and reading its tensors one at a time."""

import glob
import json
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

import huggingface_hub
import safetensors
import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from mixprec._ops.frozen import INT4, WEIGHT_DTYPES

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER = "adapter_model.safetensors"

_MOST_JSON_BYTES = 100_000_000  # as for a safetensors header

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}


class FileTensor(NamedTuple):
    """A tensor that can be read from open files."""

    file: Path
    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    # If it is split off or joined, the stored tensors. `file` and `key` are those of the first.
    parts: "tuple[FileTensor, ...]" = ()
    # Then this does to any tensors, one for each part, what `read` does to the stored ones.
    join: "Callable[[Callable[[FileTensor], Tensor]], Tensor] | None" = None
    # 4-bit codes have the shape [out, in], whichever way the file or the layer holds them.
    is_4_bit: bool = False

    @property
    def precision(self) -> torch.dtype:
        return INT4 if self.is_4_bit else self.dtype

    @property
    def is_codes(self) -> bool:
        return self.is_4_bit or self.dtype in WEIGHT_DTYPES

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.file}: {self.key!r} {problem}")


def _names(variant: str | None) -> tuple[str, str]:
    """The names of a checkpoint's single file and of its index."""
    dotted = f".{variant}" if variant else ""
    return f"model{dotted}.safetensors", f"model.safetensors.index{dotted}.json"


class Folder(NamedTuple):
    """A checkpoint's folder, with its index if the tensors are in shards."""

    path: Path
    variant: str | None
    shards: dict[str, str]  # the name of each tensor's file
    lacks_metadata: bool = False  # transformers fails on such an index


def locate(
    name_or_folder: str | os.PathLike[str], subfolder: str, variant: str | None, **hub: Any
) -> Folder:
    """The folder with the checkpoint, after downloading only what is read from it."""
    name = os.path.expanduser(name_or_folder)
    if os.path.isdir(name):
        return _read_index(Path(name, subfolder), variant)
    if name.endswith(".gguf"):
        raise ValueError(f"{name}: GGUF is not supported; only safetensors files are read")
    if os.path.exists(name):
        raise NotADirectoryError(f"{name} is a file; pass the folder that holds it and {CONFIG}")
    is_path = name.startswith((".", "/")) or "\\" in name or os.path.isabs(name)
    if is_path or not isinstance(name_or_folder, str):
        raise FileNotFoundError(f"there is no folder {name}")

    def download(names: list[str]) -> Path:
        patterns = [glob.escape(str(PurePosixPath(subfolder, file))) for file in names]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, **hub))

    snapshot = download(
        [CONFIG, GENERATION_CONFIG, MODELOPT_CONFIG, ADAPTER_CONFIG, ADAPTER, *_names(variant)]
    )
    folder = _read_index(snapshot / subfolder, variant)
    if shards := set(folder.shards.values()):
        hub["revision"] = snapshot.name  # the same commit, even if the branch has just moved
        download(sorted(shards))
    return folder


def read_json(file: Path) -> dict[str, Any]:
    if file.stat().st_size > _MOST_JSON_BYTES:
        raise ValueError(f"{file} is larger than {_MOST_JSON_BYTES} bytes")
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file} does not hold a JSON object")
    return content


def open_folder(folder: Folder, stack: ExitStack) -> tuple[Path, dict[str, FileTensor]]:
    """The file that lists the tensors, and the tensors. Only headers are read."""
    single, listing = (folder.path / name for name in _names(folder.variant))
    if not folder.shards:
        require_safetensors(single, listing)
        return single, _open_shard(single, stack)

    shards: dict[str, dict[str, FileTensor]] = {}
    for key, name in folder.shards.items():
        file = folder.path / name
        if name not in shards:
            if not file.is_file():
                raise FileNotFoundError(f"{file} is missing; it should hold {key!r}")
            shards[name] = _open_shard(file, stack)
        if key not in shards[name]:
            raise ValueError(f"{file} lacks {key!r}, which {listing.name} places there")
    for shard in shards.values():
        for key, entry in shard.items():
            if key not in folder.shards:
                raise entry.error(f"is not listed in {listing.name}")
    return listing, {key: shards[name][key] for key, name in folder.shards.items()}


def require_safetensors(*files: Path) -> None:
    if not any(file.is_file() for file in files):
        if any(files[0].parent.glob("*.gguf")):
            raise FileNotFoundError(f"{files[0].parent} has only GGUF, which is not supported")
        raise FileNotFoundError(
            f"{files[0].parent} has no {' or '.join(file.name for file in files)}. Only safetensors"
            " files are read, because loading a pickled checkpoint can run code"
        )


def open_files(files: list[Path], stack: ExitStack) -> dict[str, FileTensor]:
    """The tensors of files that transformers chose. It may have chosen pickled ones."""
    tensors: dict[str, FileTensor] = {}
    for file in files:
        if file.suffix == ".safetensors":
            tensors |= _open_shard(file, stack)
            continue
        for key, x in load_state_dict(file, weights_only=True).items():
            tensors[key] = FileTensor(file, key, x.dtype, tuple(x.shape), x.detach)
    return tensors


def _read_index(folder: Path, variant: str | None) -> Folder:
    """A single file takes precedence over an index, as it does in transformers."""
    single, file = (folder / name for name in _names(variant))
    if single.is_file() or not file.is_file():
        return Folder(folder, variant, {})
    content = read_json(file)
    index = content.get("weight_map")
    if not isinstance(index, dict) or not index:
        raise ValueError(f"{file} has no weight_map")
    for key, name in index.items():
        path = PureWindowsPath(name if isinstance(name, str) else "")  # It knows both separators.
        if path.suffix != ".safetensors" or path.anchor or ".." in path.parts:
            raise ValueError(
                f"{file} places {key!r} in {name!r}, which is no safetensors file inside its folder"
            )
    return Folder(folder, variant, index, not isinstance(content.get("metadata"), dict))


def _open_shard(file: Path, stack: ExitStack) -> dict[str, FileTensor]:
    try:
        # Mapped pages would count as resident, and change or vanish with the file.
        handle = stack.enter_context(safetensors.safe_open(file, "pt", backend="pread"))
    except safetensors.SafetensorError as error:
        problem = _truncation(file) or f"is not a valid safetensors file: {error}"
        raise ValueError(f"{file} {problem}") from None
    tensors = {}
    for key in handle.keys():  # noqa: SIM118 (it is no dict)
        header = handle.get_slice(key)
        if header.get_dtype() not in _DTYPES:
            kind = "FP4" if header.get_dtype() == "F4" else header.get_dtype()
            raise ValueError(f"{file}: {key!r} has the unsupported dtype {kind}")
        dtype, shape = _DTYPES[header.get_dtype()], tuple(header.get_shape())
        tensors[key] = FileTensor(file, key, dtype, shape, partial(_read, handle, file, key))
    return tensors


def _read(handle: Any, file: Path, key: str) -> Tensor:
    try:
        return handle.get_tensor(key)
    except (safetensors.SafetensorError, OSError) as error:
        raise ValueError(f"{file}: {key!r} cannot be read: {error}") from None


def aligned_copy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A copy in torch's own memory. Unlike a read buffer, that is aligned to cache lines."""
    return tensor.to(dtype or tensor.dtype, copy=True, memory_format=torch.contiguous_format)


def _truncation(file: Path) -> str | None:
    """Names the first tensor that is cut off, which safetensors does not."""
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        if length > _MOST_JSON_BYTES:
            return None
        header = stream.read(length)
    available = file.stat().st_size - 8 - length
    if available < 0:
        return "is truncated within its header"
    try:
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        ends = [(entry["data_offsets"][1], key) for key, entry in entries.items()]
        return f"is truncated at {min(end for end in ends if end[0] > available)[1]!r}"
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return None
