"""What version 1 wrote still opens, and computes what it did."""

import inspect
import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import mixprec
from mixprec._core.numerics import BF16
from mixprec._ops.attention import attend
from released import write_objects, write_rearranged
from released.outputs import UNROUNDED, assert_as_released
from released.write import FOLDERS, MODELS, RECORDED, step
from released.write_unrounded import reverted_outputs

FILES = Path(__file__).parents[1] / "data" / "released_v1"
RESULTS = torch.load(FILES / "results.pt")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
reads_exports = pytest.mark.skipif(
    torch.__version__ < "2.13", reason="torch reads no export of a later torch"
)


def unpickled(name):
    return pickle.loads((FILES / f"{name}.pickle").read_bytes())


def assert_computes(model, name):
    input, expected = RESULTS[name]
    with torch.no_grad(), mixprec.exact():
        assert_as_released(name, model(input), expected)


def attend_step_by_step(heads, mask, causal, format, dtype):
    return attend(heads, mask, causal, 0.0, False, BF16)[0]


@pytest.mark.parametrize("name", MODELS)
def test_pickled_model(name, monkeypatch):
    model = unpickled(name)
    if name == "encoder_delayed":
        # Fused attention rounds in other places than the release did, and fp8 magnifies that.
        input, expected = RESULTS[name]
        with torch.no_grad():
            assert (model(input) - expected).norm() < 0.01 * expected.norm()
        monkeypatch.setattr("mixprec.nn._attention.attend_fused", attend_step_by_step)
    assert_computes(model, name)
    assert_computes(pickle.loads(pickle.dumps(model)), name)
    assert any("amax_history" in key for key in model.state_dict()) == name.endswith("delayed")
    assert not any(
        key.startswith("_mp_") for x in mixprec.revert(model).modules() for key in vars(x)
    )


def test_pickled_report():
    report = unpickled("report")
    assert report["0"].precision == "bf16" and report.left == []
    assert "1 of 1 layers in low precision\n" in repr(report)


def test_model_that_was_pickled_during_calibration():
    model, calibration = unpickled("calibrating")
    model(torch.tensor([-3.0, 0.0]))
    assert calibration.layers == {"0": (-3, 2)}


def test_pickled_loader_with_a_batch_sampler():
    loader = unpickled("loader")
    for each in (loader, pickle.loads(pickle.dumps(loader))):
        assert len(each) == 2 and [x.tolist() for x in each] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_recipes_load_under_an_allow_list():
    kinds = list(map(type, write_objects.RECIPES))
    with torch.serialization.safe_globals([*kinds, mixprec.Format]):
        assert torch.load(FILES / "recipes.pt", weights_only=True) == write_objects.RECIPES
    assert "amax_history_len" in inspect.getsource(mixprec.DelayedScaling)


@pytest.mark.parametrize("name", RECORDED)
def test_trace(name):
    assert_computes(torch.jit.load(FILES / f"{name}.trace"), name)


@reads_exports
@pytest.mark.parametrize("name", RECORDED)
def test_exported_program(name):
    assert_computes(torch.export.load(FILES / f"{name}.pt2").module(), name)


@pytest.mark.parametrize("kind", ["trace", pytest.param("pt2", marks=reads_exports)])
def test_recorded_graph_adds_to_its_histories(kind):
    path, model = FILES / f"images_delayed.{kind}", unpickled("images_delayed")
    if kind == "trace":
        graph = torch.jit.load(path)
        inlined = graph.inlined_graph  # Its nodes die with it.
        nodes = inlined.findAllNodes("prim::Constant")
        constants = [node.output().toIValue() for node in nodes]
    else:
        program = torch.export.load(path)
        graph, constants = program.module(), program.constants.values()
    histories = [x for x in constants if torch.is_tensor(x)]
    for history in histories:
        history[:, 0] = 0
    for each in (graph, model):
        each(RESULTS["images_delayed"][0] * 3).square().sum().backward()
    expected = [x for key, x in model.state_dict().items() if "amax_history" in key]
    assert expected and all(history[:, 0].all() for history in expected)
    assert sorted(x.tolist() for x in histories) == sorted(x.tolist() for x in expected)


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
        assert_as_released(name, mixprec.from_pretrained(folder)(**inputs)[0], expected)


def test_int8_weights_have_the_values_that_they_had():
    with torch.no_grad():
        assert_close(reverted_outputs(), UNROUNDED, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["pickle", "trace", pytest.param("pt2", marks=reads_exports)])
def test_model_with_packed_codes(backend, kind):
    path = FILES.with_name("packed_v1") / f"model.{kind}"
    input, expected, weights = torch.load(path.with_name("result.pt"))
    if kind == "pickle":
        model = pickle.loads(path.read_bytes())
    else:
        model = torch.jit.load(path) if kind == "trace" else torch.export.load(path).module()
    assert_close(model(input), expected)
    if kind == "pickle":
        assert_close(mixprec.revert(model).state_dict(), weights, rtol=0, atol=0)
