"""What version 1 wrote still opens, and computes what it did."""

import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import mixprec
from released import write_rearranged
from released.write import FOLDERS, MODELS, RECORDED, step

FILES = Path(__file__).parents[1] / "data" / "released_v1"
RESULTS = torch.load(FILES / "results.pt")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def unpickled(name):
    return pickle.loads((FILES / f"{name}.pickle").read_bytes())


def assert_computes(model, name):
    input, expected = RESULTS[name]
    with torch.no_grad(), mixprec.exact():
        assert_close(model(input), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", MODELS)
def test_pickled_model(name):
    model = unpickled(name)
    assert_computes(model, name)
    assert_computes(pickle.loads(pickle.dumps(model)), name)
    assert any("amax_history" in key for key in model.state_dict()) == name.endswith("delayed")
    assert not any(
        key.startswith("_mp_") for x in mixprec.revert(model).modules() for key in vars(x)
    )


@pytest.mark.parametrize("name", RECORDED)
def test_trace(name):
    assert_computes(torch.jit.load(FILES / f"{name}.trace"), name)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch reads no export of a later torch")
@pytest.mark.parametrize("name", RECORDED)
def test_exported_program(name):
    assert_computes(torch.export.load(FILES / f"{name}.pt2").module(), name)


@pytest.mark.parametrize("name", ["masters_bfloat16", "masters_float16"])
def test_pickled_run_takes_the_same_step(name):
    (model, optimizer), (input, expected) = unpickled(name), RESULTS[name]
    step(model, optimizer, input)
    assert_close(model.state_dict(), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", FOLDERS)
def test_saved_folder(name):
    model = mixprec.from_pretrained(FILES / name)
    assert_computes(lambda input: model(input).logits, name)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", write_rearranged.SIZES)
def test_saved_folder_with_computed_or_split_weights(name, version):
    folder = FILES.with_name(f"rearranged_v{version}") / name
    inputs, expected = torch.load(folder / "result.pt")
    with torch.no_grad(), mixprec.exact():
        assert_close(mixprec.from_pretrained(folder)(**inputs)[0], expected, rtol=1e-4, atol=1e-5)
