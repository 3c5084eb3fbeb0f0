"""``prepare``, ``convert`` and ``autotune``."""

import copy
import json
import pickle

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.testing import assert_close

import mixprec
from mixprec.compat.ipex import quantization as q
from support.contract import relative_error
from support.ipex_scales import KEYED, RECORD, X, keyed, recorded_model
from support.quantized import mlp, snapshot, tied_model, tokens

STATIC, DYNAMIC = q.default_static_qconfig_mapping, q.default_dynamic_qconfig_mapping
WEIGHTS = q.default_static_qconfig.weight
weight_only = q.get_weight_only_quant_qconfig_mapping


def calibrated(mapping=STATIC, **options):
    prepared = q.prepare(recorded_model(), mapping, example_inputs=X, **options)
    for batch in RECORD["calibration_inputs"]:
        assert_close(prepared(batch), recorded_model()(batch))
    return prepared


def quantized_layers(model):
    return [name for name, layer in model.named_modules() if "quantized=" in layer.extra_repr()]


def test_the_default_calibration_finds_the_scales_that_ipex_found(tmp_path):
    prepared = calibrated()
    prepared.save_qconf_summary(qconf_summary=tmp_path / "ours.json")
    ours, theirs = map(mixprec.Calibration.load, (tmp_path / "ours.json", KEYED))
    assert ours.layers["conv"] == pytest.approx(theirs.layers["conv"])
    # IPEX observes this input before the pooling.
    assert ours.layers["fc"] == pytest.approx(theirs.layers["fc"], rel=0.05)
    assert relative_error(q.convert(prepared)(X), RECORD["default_converted_output"]) < 0.02


@pytest.mark.parametrize("dtype", [torch.quint8, torch.qint8])
@pytest.mark.parametrize("qscheme", [torch.per_tensor_affine, torch.per_tensor_symmetric])
@pytest.mark.parametrize("kind", [ao.MinMaxObserver, ao.MovingAverageMinMaxObserver])
def test_inputs_are_rounded_as_their_observer_says(kind, qscheme, dtype):
    make, layer = kind.with_args(dtype=dtype, qscheme=qscheme), nn.Linear(16, 16, bias=False)
    nn.init.eye_(layer.weight)
    prepared, observer = q.prepare(layer.eval(), ao.QConfig(make, WEIGHTS)), make()
    for size in (1, 3):
        prepared(observer(torch.randn(8, 16) * size + 1))
    x, (scale, zero) = torch.randn(8, 16) * 6, observer.calculate_qparams()
    limits = observer.quant_min, observer.quant_max
    expected = torch.fake_quantize_per_tensor_affine(x, float(scale), int(zero), *limits)
    assert_close(q.convert(prepared)(x), expected)


@pytest.mark.parametrize("inplace", [False, True])
def test_copies(inplace):
    given = recorded_model()
    prepared = q.prepare(given, STATIC, X, inplace=inplace)
    prepared(X)
    model = q.convert(prepared, inplace=inplace)
    assert (prepared is given) == (model is prepared) == inplace
    assert quantized_layers(model) == ["conv", "fc"]
    assert not model.fc._forward_pre_hooks and not hasattr(model, "save_qconf_summary")
    if not inplace:
        assert snapshot(given) == snapshot(prepared) == snapshot(recorded_model())
        assert not given.fc._forward_pre_hooks
        assert torch.equal(q.convert(pickle.loads(pickle.dumps(prepared)))(X), model(X))


def test_a_summary_replaces_the_calibration_until_the_model_runs_again(tmp_path):
    first, path = calibrated(), tmp_path / "summary.json"
    first.save_qconf_summary(path)
    second = q.prepare(recorded_model(), STATIC, X)
    second(X * 100)
    second.load_qconf_summary(qconf_summary=path)
    second.save_qconf_summary(path)
    assert torch.equal(q.convert(second)(X), q.convert(first)(X))
    fresh = q.prepare(recorded_model(), STATIC, X)
    for prepared in (second, fresh):
        prepared(X / 2)
    assert torch.equal(q.convert(second)(X), q.convert(fresh)(X))


def test_a_summary_by_ipex_with_a_layer_left_in_float(tmp_path):
    prepared, document = q.prepare(recorded_model(), STATIC, X), keyed()
    prepared.load_qconf_summary(KEYED)
    assert relative_error(q.convert(prepared)(X), RECORD["default_converted_output"]) < 0.01
    document[" "]["q_op_infos"]["0"]["input_tensor_infos"][0]["force_dtype"] = "torch.float32"
    (path := tmp_path / "edited.json").write_text(json.dumps(document))
    prepared.load_qconf_summary(path)
    prepared(X)
    prepared.save_qconf_summary(path)
    with pytest.warns(UserWarning, match=r"\['conv'\] stay in float"):
        assert quantized_layers(q.convert(prepared)) == ["fc"]


def test_a_summary_that_does_not_fit_is_refused_as_it_loads(tmp_path):
    prepared = q.prepare(nn.Sequential(recorded_model()).eval(), STATIC)
    prepared(X)
    with pytest.raises(ValueError, match="'conv': the model has no such layer"):
        prepared.load_qconf_summary(KEYED)
    with pytest.warns(UserWarning, match="SmoothQuant"):
        smooth = calibrated(q.get_smooth_quant_qconfig_mapping())
    smooth.save_qconf_summary(path := tmp_path / "smooth.json")
    with pytest.raises(ValueError, match="no static scales"):
        prepared.load_qconf_summary(path)
    assert quantized_layers(q.convert(prepared)) == ["0.conv", "0.fc"]


def test_a_failed_conversion_changes_nothing():
    model = recorded_model()
    model.fc = nn.Linear(36, 7)
    before, prepared = snapshot(model), q.prepare(model, STATIC, inplace=True)
    with pytest.raises(RuntimeError, match="has no scales"):
        q.convert(prepared, inplace=True)
    with pytest.raises(ValueError, match="'fc': it was calibrated with a weight of shape"):
        prepared.load_qconf_summary(KEYED)
    assert snapshot(model) == before
    q.prepare(model, STATIC, inplace=True)(X)
    assert not q.convert(model, inplace=True).fc._forward_pre_hooks


@pytest.mark.parametrize("folds", [True, False])
def test_batch_norm_and_dropout(folds):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Dropout()).eval()
    prepared = q.prepare(model, STATIC, bn_folding=folds)
    assert [isinstance(layer, nn.Identity) for layer in prepared] == [False, folds, True]


@pytest.mark.parametrize("mapping", [DYNAMIC, weight_only()])
def test_without_a_calibration_only_linear_layers_and_their_ties_are_quantized(mapping):
    model = tied_model().eval()
    assert quantized_layers(q.convert(q.prepare(model, mapping))) == ["0", "3", "4"]
    model[4].weight = nn.Parameter(model[4].weight.detach().clone())
    converted = q.convert(q.prepare(model, mapping))
    assert quantized_layers(converted) == ["3", "4"]
    assert 0 < relative_error(converted(tokens()), model(tokens())) < 0.02


@pytest.mark.filterwarnings("ignore:the model is no language model")
@pytest.mark.parametrize(
    ("mapping", "arguments", "size"),
    [
        (DYNAMIC, ("int8", "dynamic"), None),
        (weight_only(lowp_mode=q.WoqLowpMode.BF16), ("int8", None), None),
        (weight_only(weight_dtype=torch.qint8, lowp_mode=3), ("int8", "dynamic"), None),
        (weight_only(weight_dtype=q.WoqWeightDtype.FP8), ("fp8", None), None),
        (weight_only(weight_dtype=q.WoqWeightDtype.INT4), ("int4", None), 32),
        (weight_only(weight_dtype=2, lowp_mode=3, group_size=128), ("int4", "dynamic"), 128),
    ],
)
def test_what_each_mapping_means(mapping, arguments, size):
    layer, x = nn.Linear(256, 64).eval(), torch.randn(4, 256)
    expected = mixprec.quantize(copy.deepcopy(layer), *arguments, group_size=size)(x)
    assert torch.equal(q.convert(q.prepare(layer, mapping))(x), expected)


def test_a_per_tensor_weight_observer_warns():
    layer, x = nn.Linear(256, 64).eval(), torch.randn(4, 256)
    with pytest.warns(UserWarning, match="a scale for each output"):
        prepared = q.prepare(layer, ao.default_dynamic_qconfig)
    assert torch.equal(q.convert(prepared)(x), q.convert(q.prepare(layer, DYNAMIC))(x))


def test_weight_only_settings_can_be_read_and_replaced():
    qconfig = weight_only(lowp_mode=q.WoqLowpMode.BF16).global_qconfig
    assert isinstance(qconfig, q.QConfigWoq) and qconfig.lowp_mode is q.WoqLowpMode.BF16
    prepared = q.prepare(nn.Linear(8, 8), qconfig._replace(weight_dtype=q.WoqWeightDtype.FP8))
    assert "quantized=fp8" in repr(q.convert(prepared))


def test_outliers_cost_no_more_than_under_smooth_quant(tmp_path):
    def on_grid(values, largest):
        return (values / largest * 127).round() * largest / 127

    layer, x = nn.Linear(256, 64, bias=False).eval(), torch.randn(64, 256)
    x[:, [3, 77]] *= 100
    a, w = x.double(), layer.weight.detach().double()
    factors = (a.abs().amax(0) / w.abs().amax(0)).sqrt()
    smooth_a, smooth_w = a / factors, w * factors
    smooth_w = on_grid(smooth_w, smooth_w.abs().amax(1, keepdim=True))
    smoothed = on_grid(smooth_a, smooth_a.abs().max()) @ smooth_w.T

    with pytest.warns(UserWarning, match="alpha.* no effect"):
        prepared = q.prepare(layer, q.get_smooth_quant_qconfig_mapping(alpha=0.5), x)
    with pytest.raises(FileNotFoundError):
        prepared.load_qconf_summary(tmp_path / "absent.json")
    assert relative_error(q.convert(prepared)(x), a @ w.T) > 1e-4
    assert relative_error(q.convert(prepared)(x), a @ w.T) < 1.25 * relative_error(
        smoothed, a @ w.T
    )


def prepared_with(activation=ao.MinMaxObserver, weight=WEIGHTS):
    return lambda: q.prepare(mlp(), ao.QConfig(activation, weight))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: weight_only(weight_dtype=q.WoqWeightDtype.NF4), NotImplementedError, "NF4"),
        (lambda: weight_only(group_size=64), NotImplementedError, "one scale for each output"),
        (lambda: weight_only(weight_qscheme=1), NotImplementedError, "symmetric"),
        (lambda: weight_only(weight_dtype=2, weight_qscheme=2), NotImplementedError, "zero points"),
        (lambda: weight_only(weight_dtype=2, group_size=8), ValueError, "group_size"),
        (lambda: weight_only(lowp_mode=7), ValueError, "WoqLowpMode"),
        (lambda: weight_only(act_quant_mode=8), ValueError, "WoqActQuantMode"),
        (lambda: q.prepare(mlp(), ao.float16_dynamic_qconfig), NotImplementedError, "weights"),
        (prepared_with(weight=ao.MinMaxObserver), NotImplementedError, "symmetric"),
        (
            prepared_with(weight=WEIGHTS.with_args(quant_min=-8, quant_max=7)),
            NotImplementedError,
            "whole range",
        ),
        (prepared_with(ao.PerChannelMinMaxObserver), NotImplementedError, "per-tensor"),
        (prepared_with(ao.FakeQuantize), NotImplementedError, "FakeQuantize"),
        (lambda: q.prepare(mlp(), ao.QConfigMapping()), TypeError, "a global one"),
        (lambda: q.convert(mlp()), ValueError, "not prepared"),
        (lambda: q.autotune(mlp(), [], op_type_dict={"add": {}}), NotImplementedError, "op_type"),
        (lambda: q.autotune(mlp(), [], accuracy_criterion={"a": 1}), ValueError, "relative"),
    ],
)
def test_what_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("criterion", [{"relative": 0.01}, {"absolute": 0.1}])
def test_autotune_calibrates_on_more_samples_until_the_model_is_accurate(criterion):
    model, x = mlp().eval(), torch.randn(8, 33)
    x[:4] /= 100  # These alone give scales that clip the others.
    loader = torch.utils.data.DataLoader([(row, 0) for row in x], batch_size=2)

    def score(candidate):
        return 10 - relative_error(candidate(x), model(x))

    options = {"eval_func": score, "accuracy_criterion": criterion}
    with pytest.raises(RuntimeError, match=r"where 9\.9\d* is needed"):
        q.autotune(model, loader, sampling_sizes=[4], **options)
    tuned = q.convert(q.autotune(model, loader, sampling_sizes=[4, 8], **options))
    assert 9.9 < score(tuned) < 10
    assert 9.9 < score(q.convert(q.autotune(model, None, calib_func=lambda m: m(x)))) < 10


def test_autotune_takes_smoothquant_args_sixth():
    model, x = mlp().eval(), torch.randn(8, 33)
    with pytest.warns(UserWarning, match="in place of SmoothQuant"):
        tuned = q.autotune(model, [x / 100], None, None, None, {"alpha": 0.5}, [1])
    assert 0 < relative_error(q.convert(tuned)(x), model(x)) < 0.02
