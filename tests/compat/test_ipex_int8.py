import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mixprec
from mixprec.compat import ipex
from support.contract import relative_error
from support.ipex_scales import (
    DATA,
    KEYED,
    RECORD,
    X,
    keyed,
    keyed_by_parent,
    recorded_model,
    with_bare_multipliers,
    with_multipliers,
    with_steps,
)

pytestmark = pytest.mark.usefixtures("fresh_toggles")


@pytest.fixture
def model():
    return recorded_model()


def on_grid(x, step, zero=128):
    return ((x / step).round().clamp(-zero, 255 - zero) * step).double()


def int8_weight(layer):
    weight = layer.weight.detach()
    return on_grid(weight, weight.abs().amax(tuple(range(1, weight.dim())), keepdim=True) / 127)


def reference(model, first, second):
    """In float64, given the (step, zero point) of each layer's input."""
    hidden = F.conv2d(on_grid(X, *first), int8_weight(model.conv), model.conv.bias.double())
    hidden = on_grid(model[1:4](hidden), *second)
    return F.linear(hidden, int8_weight(model.fc), model.fc.bias.double())


KEYED_GRIDS = (0.025992972776293755, 126), (0.009595307521522045, 0)
GRIDS = {
    with_multipliers: ((1 / 64,), (1 / 90, 0)),
    with_bare_multipliers: ((1 / 64,), (1 / 90, 0)),
    with_steps: ((0.02, 100), (0.03,)),
    keyed: KEYED_GRIDS,
    keyed_by_parent: KEYED_GRIDS,
}


@pytest.fixture
def write(tmp_path):
    def write(document):
        path = tmp_path / "scales.json"
        path.write_text(json.dumps(document))
        return path

    return write


def test_a_pass_that_was_cut_short_does_not_spoil_the_next(model, write):
    def interrupt(*_):
        raise KeyboardInterrupt

    ipex.enable_auto_mix_precision(torch.int8, configure_file=write(with_multipliers()))
    expected = model(X)
    with model.fc.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(X)
    assert torch.equal(model(X), expected)


@pytest.mark.parametrize("layout", GRIDS)
def test_each_layout_serves_the_toggles_and_quantize(model, write, layout):
    path, expected = write(layout()), reference(model, *GRIDS[layout])
    # As an editor on Windows might save it.
    text = json.dumps(layout(), sort_keys=True, indent=1)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    ipex.enable_auto_mix_precision(torch.uint8, configure_file=path)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert relative_error(model(X), expected) < 1e-6
    assert relative_error(model.forward(X), expected) < 1e-6
    assert ipex.core.get_int8_configures() == layout()
    ipex.enable_auto_mix_precision(None)
    calibration = ipex.AmpConf(torch.int8, path).to_calibration(model, X)
    assert (
        relative_error(mixprec.quantize(model, "int8", "static", calibration)(X), expected) < 1e-6
    )


def test_the_file_of_ipex_gives_the_output_of_ipex(model):
    with ipex.amp.autocast(configure=ipex.AmpConf(torch.int8, KEYED)):
        y = model(X)
    # IPEX's weight steps are amax / 127.5, and ours amax / 127.
    assert relative_error(y, RECORD["default_converted_output"]) < 0.01
    assert torch.equal(mixprec.quantize(model, "int8", "static", KEYED)(X), y)


def test_a_file_without_names_says_how_to_match_it(write):
    with pytest.raises(ValueError, match=r"scales\.json.*to_calibration"):
        mixprec.Calibration.load(write(with_steps()))


@pytest.mark.parametrize("block_per_batch", [True, False])
def test_calibration_runs_in_fp32_and_saves_what_it_saw(model, tmp_path, block_per_batch):
    batches, conf = RECORD["calibration_inputs"], ipex.AmpConf(torch.int8)
    stock = [model(x) for x in batches]
    calibrating = ipex.AutoMixPrecision(conf, running_mode="calibration")
    if block_per_batch:
        outputs = [calibrating(model.forward)(x) for x in batches]
    else:
        with ipex.amp.calibrate():
            outputs = [model(x) for x in batches]
            mixprec.report(model, 100 * X)
    assert all(map(torch.equal, outputs, stock))
    conf.save(tmp_path / "new.json")
    saved = json.loads((tmp_path / "new.json").read_text())
    fixture = json.loads((DATA / "ipex_scales_v1.json").read_text())
    assert [call.keys() for call in saved] == [call.keys() for call in fixture]
    assert [call["name"] for call in saved] == ["Convolution", "Linear"]
    inputs = torch.cat(batches)
    amax = [float(x.detach().abs().max()) for x in (inputs, model[:4](inputs))]
    assert [call["inputs_scale"][0] for call in saved] == pytest.approx([127.5 / x for x in amax])
    expected = reference(model, *[(x / 127.5,) for x in amax])
    for file in (None, tmp_path / "new.json", DATA / "ipex_scales_v1.json"):
        with ipex.AutoMixPrecision(conf if file is None else ipex.AmpConf(torch.int8, file)):
            assert relative_error(model(X), expected) < 1e-6
    mixprec.quantize(model, "int8", "static", tmp_path / "new.json")
    assert relative_error(model(X), expected) < 1e-6


def test_the_bare_toggles_calibrate_a_layer_that_is_called_twice():
    layer, x = nn.Linear(8, 8), torch.randn(16, 8)
    model = nn.Sequential(layer, nn.ReLU(inplace=True), layer)
    stock = model(x)
    with pytest.warns(UserWarning, match="calibration"):
        ipex.enable_auto_mix_precision(torch.int8)
    ipex.core.enable_int8_calibration()
    for batch in (torch.zeros(2, 8), torch.empty(0, 8), x):
        model(batch)
        ipex.core.calibration_reset()
    ipex.core.add_indicators()
    calls = ipex.core.get_int8_configures()
    ipex.core.clear_indicators()
    ipex.core.disable_int8_calibration()
    ipex.core.load_indicators_file(calls)
    assert len(calls) == 2 and calls[0]["inputs_scale"] < calls[1]["inputs_scale"]
    assert 1e-4 < relative_error(model(x), stock) < 0.02


def test_recalibrating_keeps_the_choices_of_a_file(model, write):
    calls = with_multipliers()
    calls[0].update(quantized=False, algorithm="moving_averager_min_max")
    conf = ipex.AmpConf(torch.int8, write(calls))
    with ipex.AutoMixPrecision(conf, "calibration"):
        model(X), model(3 * X)
    first, second = ipex.get_int8_configures()
    assert first["inputs_scale"] == pytest.approx([127.5 / float(2 * X.abs().max())])
    assert (first["quantized"], second["inputs_uint8_used"]) == (False, [True])
    with ipex.AutoMixPrecision(conf):
        assert [row.precision for row in mixprec.report(model, X)] == ["stock", "int8"]


def test_edited_weights_are_used_and_gradients_are_those_of_stock(model):
    stock = copy.deepcopy(model)
    stock(X).sum().backward()
    ipex.enable_auto_mix_precision(torch.int8, configure_file=KEYED)
    model(X).sum().backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 0.1
    model.conv.weight.data.neg_()
    model.fc.weight.data.mul_(3)
    assert relative_error(model(X), reference(model, *KEYED_GRIDS)) < 1e-6


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.small, self.large = nn.GRU(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, large):
        x = self.rnn(x)[0]
        return self.large(100 * x) if large else self.small(x)


def test_names_match_branches_and_recurrent_layers_need_no_entry():
    model, x, conf = Branching(), torch.randn(20, 4), ipex.AmpConf(torch.int8)
    with ipex.AutoMixPrecision(conf, "calibration"):
        model(x, False), model(x, True)
    for large in (True, False):
        stock = model(x[:9], large)
        with ipex.AutoMixPrecision(conf):
            assert 1e-4 < relative_error(model(x[:9], large), stock) < 0.03


def test_names_are_known_when_only_forward_is_ever_called(tmp_path):
    model, x, conf = Branching(), torch.randn(20, 4), ipex.AmpConf(torch.int8)
    with ipex.AutoMixPrecision(conf, "calibration"):
        model.forward(x, False), model.forward(x, True)
    conf.save(tmp_path / "scales.json")
    assert list(mixprec.Calibration.load(tmp_path / "scales.json").layers) == ["small", "large"]
    stock, fresh = model(x, True), copy.deepcopy(model)
    with ipex.AutoMixPrecision(ipex.AmpConf(torch.int8, tmp_path / "scales.json")):
        assert 1e-4 < relative_error(fresh.forward(x, True), stock) < 0.03


def test_a_tied_head_is_saved_under_its_own_name(tmp_path):
    model, tokens = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 9)), torch.arange(9)
    model[1].weight = model[0].weight
    conf = ipex.AmpConf(torch.int8)
    with ipex.AutoMixPrecision(conf, "calibration"):
        model(tokens)
    conf.save(tmp_path / "tied.json")
    assert list(mixprec.Calibration.load(tmp_path / "tied.json").layers) == ["1"]


def test_parts_of_a_model_may_be_called_in_turn():
    first, second, x = nn.Linear(8, 8), nn.Linear(8, 8), torch.randn(16, 8)
    stock, conf = second(100 * first(x)), ipex.AmpConf(torch.int8)
    for mode in ("calibration", "inference"):
        with ipex.AutoMixPrecision(conf, mode):
            outputs = [second(100 * first(x)) for _ in range(2)]
    assert len(ipex.get_int8_configures()) == 2
    assert all(1e-4 < relative_error(y, stock) < 0.03 for y in outputs)


def edited(layout, edit):
    document = layout()
    edit(document if type(document) is list else document[" "]["q_op_infos"])
    return document


@pytest.mark.parametrize(
    ("layout", "edit", "words"),
    [
        (with_multipliers, lambda x: x[2].pop("inputs_scale"), r"entry 2 \(Linear\).*missing"),
        (with_multipliers, lambda x: x[2].update(inputs_scale=[0]), "Linear.*positive"),
        (with_multipliers, lambda x: x[2].update(inputs_scale=[1, 2]), "Linear.*one positive"),
        (with_multipliers, lambda x: x[0].update(quantized="no"), "Convolution.*true or false"),
        (with_multipliers, list.reverse, "MaxPooling.*order"),
        (with_multipliers, list.clear, "no scale"),
        (with_steps, lambda x: x[0].update(input_zero_points=[256]), "conv2d.*0 to 255"),
        (with_steps, lambda x: x[2].update(input_scales=[float("nan")]), "linear.*positive"),
        (keyed, lambda x: x["4"]["input_tensor_infos"][0].pop("scale"), "'fc'.*missing"),
    ],
)
def test_a_faulty_file_is_refused_and_changes_nothing(model, write, layout, edit, words):
    ipex.enable_auto_mix_precision(torch.int8, configure_file=KEYED)
    before, path = model(X), write(edited(layout, edit))
    with pytest.raises(ValueError, match=rf"scales\.json.*{words}"):
        ipex.AmpConf(torch.int8, path)
    with pytest.raises(ValueError, match=words):
        ipex.enable_auto_mix_precision(torch.int8, True, path)
    assert torch.equal(model(X), before) and not ipex.get_train()


@pytest.mark.parametrize(
    ("layout", "cut", "words"),
    [(with_multipliers, -50, "Linear"), (keyed, -500, "fc"), (keyed, 0, "truncated")],
)
def test_a_truncated_file_names_the_operator(write, layout, cut, words):
    path = write(layout())
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.raises(ValueError, match=rf"scales\.json.*{words}"):
        ipex.AmpConf(torch.int8, path)


@pytest.mark.parametrize(
    ("layout", "edit", "words"),
    [
        (with_multipliers, list.pop, "no scale for call 2, a Linear.*'fc'"),
        (with_multipliers, lambda x: x.pop(0), r"\(Linear\) does not match.*'conv'"),
        (with_multipliers, lambda x: x.append(x[2] | {"id": 3}), r"entry 3 \(Linear\) is unused"),
        (with_steps, lambda x: x[2].update(weight_scales=[[1] * 6]), "does not match.*'fc'"),
        (keyed, lambda x: x.pop("4"), "no scale.*'fc'"),
        (keyed, lambda x: x["4"].update(fqn="head"), "'head'.* is unused"),
        (keyed, lambda x: x["4"]["weight_tensor_infos"][0]["scale"].pop(), "does not match.*'fc'"),
    ],
)
def test_a_file_for_another_model_is_refused(model, write, layout, edit, words):
    stock, path = model(X), write(edited(layout, edit))
    conf = ipex.AmpConf(torch.int8, path)
    with pytest.raises(ValueError, match=rf"scales\.json.*{words}"), ipex.AutoMixPrecision(conf):
        model(X)
    with pytest.raises(ValueError, match=words):
        conf.to_calibration(model, X)
    with pytest.raises(ValueError, match=r"scales\.json"):
        mixprec.quantize(model, "int8", "static", path)
    assert torch.equal(model(X), stock)
