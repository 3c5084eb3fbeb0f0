"""Finding, downloading and reading Fashion-MNIST (Zalando Research, MIT licence)."""

import gzip
import http.client
import math
import os
import struct
import tempfile
import urllib.request
import zlib
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
# Each file, with the number of dimensions that it holds.
FILES = {
    "train-images-idx3-ubyte.gz": 3,
    "train-labels-idx1-ubyte.gz": 1,
    "t10k-images-idx3-ubyte.gz": 3,
    "t10k-labels-idx1-ubyte.gz": 1,
}
SIDE = 28
CLASSES = 10

Split = tuple[Tensor, Tensor]  # Images [count, 1, 28, 28] from 0 to 1, and their labels.


class DataError(Exception):
    """The data is missing or damaged."""


def load(folder: Path | None, url: str = URL) -> tuple[Split, Split]:
    """The training and test sets: from ``folder``, or Debian's package, or else a download."""
    if folder is None and all((DEBIAN_FOLDER / name).is_file() for name in FILES):
        folder = DEBIAN_FOLDER
    elif folder is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = cache / "mixprec" / "fashion-mnist"
        for name in FILES:
            if not (folder / name).is_file():
                download(f"{url.rstrip('/')}/{name}", folder / name)
    return read_split(folder, "train"), read_split(folder, "t10k")


def download(url: str, path: Path) -> None:
    """The file appears only once it has been read back whole, with gzip's checksum."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            partial = Path(scratch, path.name)
            with (
                urllib.request.urlopen(url, timeout=30) as response,
                partial.open("wb") as file,
                tqdm(desc=path.name, total=response.length, unit="B", unit_scale=True) as progress,
            ):
                while chunk := response.read(1 << 16):
                    progress.update(file.write(chunk))
            read_idx(partial, FILES[path.name])
            partial.replace(path)
    except (DataError, OSError, ValueError, http.client.HTTPException) as error:
        raise DataError(
            f"cannot download {url}: {error}. Install Debian's dataset-fashion-mnist, "
            "or name a folder that holds the files with --data"
        ) from error


def read_split(folder: Path, split: str) -> Split:
    images = read_idx(find(folder, f"{split}-images-idx3-ubyte"), dimensions=3)
    labels = read_idx(find(folder, f"{split}-labels-idx1-ubyte"), dimensions=1)
    if images.shape != (len(labels), SIDE, SIDE) or labels.max() >= CLASSES:
        raise DataError(
            f"the {split} files in {folder} must hold one {SIDE} x {SIDE} image for each label, "
            f"and labels below {CLASSES}"
        )
    return images.unsqueeze(1) / 255, labels.long()


def find(folder: Path, name: str) -> Path:
    for place in (folder, folder / "FashionMNIST" / "raw"):  # The second is torchvision's.
        for path in (place / f"{name}.gz", place / name):
            if path.is_file():
                return path
    raise DataError(f"{folder} holds neither {name}.gz nor {name}")


def read_idx(path: Path, dimensions: int) -> Tensor:
    """An IDX file is a type code, the big-endian sizes, and then the values."""
    header = struct.Struct(f">4s{dimensions}I")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        code, *shape = header.unpack_from(content)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise DataError(f"cannot read {path}: {error}") from error
    values = bytearray(content[header.size :])
    if code != bytes([0, 0, 8, dimensions]) or not values or len(values) != math.prod(shape):
        raise DataError(f"{path} is not a whole {dimensions}-D IDX file of bytes")
    return torch.frombuffer(values, dtype=torch.uint8).view(shape)
