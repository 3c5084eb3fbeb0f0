"""The Fashion-MNIST example, on made-up files and a server that the test starts."""

import functools
import gzip
import http.server
import importlib
import struct
import threading

import pytest
import torch

from support.process import ROOT, python_output, run_python

SCRIPT = "examples/fashion_mnist.py"


def write_idx(path, values):
    header = struct.pack(f">4B{values.dim()}I", 0, 0, 8, values.dim(), *values.shape)
    path.write_bytes(gzip.compress(header + values.byte().numpy().tobytes(), compresslevel=1))


@pytest.fixture
def folder(tmp_path):
    """Ten fixed patterns with noise."""
    folder, patterns = tmp_path / "source", torch.randint(200, (10, 28, 28))
    folder.mkdir()
    for split, count in (("train", 300), ("t10k", 50)):
        labels = torch.arange(count) % 10
        images = patterns[labels] + torch.randint(50, (count, 28, 28))
        write_idx(folder / f"{split}-images-idx3-ubyte.gz", images)
        write_idx(folder / f"{split}-labels-idx1-ubyte.gz", labels)
    return folder


@pytest.fixture
def data(monkeypatch, tmp_path):
    """The example's data module, with no Debian package and an empty cache."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    module = importlib.import_module("fashion_mnist_data")
    monkeypatch.setattr(module, "DEBIAN_FOLDER", tmp_path / "debian")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return module


@pytest.fixture
def url(folder, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


def test_learns_in_every_precision_and_plots(folder, tmp_path):
    plot = tmp_path / "curves.svg"
    output = python_output(SCRIPT, f"--data={folder}", f"--plot={plot}", "--epochs=12")
    rows = [line.split() for line in output.splitlines()[1:4]]
    assert [row[0] for row in rows] == ["fp32", "bf16", "fp8"]
    for precision, accuracy, *_ in rows:
        assert float(accuracy.rstrip("%")) > 90
        assert f"{precision}: {accuracy} test accuracy" in plot.read_text()


def test_a_named_folder_without_the_files_is_an_error(tmp_path):
    result = run_python(SCRIPT, f"--data={tmp_path}")
    assert result.returncode == 1
    assert "holds neither train-images" in result.stderr
    assert "Traceback" not in result.stderr


def test_downloads_once(data, folder, url):
    expected = data.load(folder, url)
    torch.testing.assert_close(data.load(None, url), expected)
    torch.testing.assert_close(data.load(None, url + "/missing"), expected)


def test_prefers_the_debian_package(data, folder, url, tmp_path):
    folder.rename(data.DEBIAN_FOLDER)
    (images, labels), _ = data.load(None, url)
    assert (images.shape, labels[:3].tolist()) == ((300, 1, 28, 28), [0, 1, 2])
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-20]),
        lambda path: path.write_text("<html>Please sign in</html>"),
        lambda path: write_idx(path, torch.zeros(5)),
    ],
)
def test_a_failed_download_leaves_nothing_behind(data, folder, url, tmp_path, damage):
    damage(folder / "train-images-idx3-ubyte.gz")
    with pytest.raises(data.DataError, match=r"cannot download .*train-images.*--data"):
        data.load(None, url)
    assert not list((tmp_path / "cache/mixprec/fashion-mnist").iterdir())


@pytest.mark.parametrize("labels", [torch.zeros(49), torch.full((50,), 10)])
def test_labels_must_fit_the_images(data, folder, url, labels):
    write_idx(folder / "t10k-labels-idx1-ubyte.gz", labels)
    with pytest.raises(data.DataError, match="for each label"):
        data.load(folder, url)
