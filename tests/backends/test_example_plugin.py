"""The example plug-in, built as a user would build it."""

import shutil

import pytest

import mixprec
from support.plugins import compile_library, evaluate
from support.process import ROOT, python_output


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    include_dir = python_output("-m", "mixprec", "include-dir").strip()

    def build(*flags):
        folder = tmp_path_factory.mktemp("outside")
        shutil.copy(ROOT / "examples/plugin/plain_c.c", folder)
        return compile_library(folder / "plain_c.so", "-I", include_dir, *flags, "plain_c.c")

    return build


def test_a_model_trains_on_it(build):
    program = """
        import copy
        from mixprec._ops import recording
        from torch import nn
        torch.manual_seed(0)
        inputs = torch.randn(100, 30)
        targets = (inputs @ torch.randn(30, 3)).tanh()
        stock = nn.Sequential(nn.Linear(30, 70), nn.ReLU(), nn.Linear(70, 3))
        model = mixprec.convert(copy.deepcopy(stock), "bf16")

        def train(model):
            optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
            for _ in range(60):
                optimizer.zero_grad()
                loss = torch.nn.functional.mse_loss(model(inputs), targets)
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            return losses

        with recording() as products:
            losses = train(model)
        kernels = sorted({product.kernel for product in products})
        result = [losses, train(stock), kernels, str(mixprec.report(model, inputs)), heard]
    """
    plugin = build("-O2", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror")
    losses, stock, kernels, report, heard = evaluate(program, plugin, MIXPREC_BACKEND="plain_c")
    assert losses[-1] < losses[0] / 10
    assert losses == pytest.approx(stock, rel=0.1)
    assert kernels == ["gemm_f32_8x8_plain_c"]
    assert f"borrows convert, sink from {mixprec.backends()[0]}" in " ".join(report.split())
    assert heard == []


def test_it_passes_the_selftest(build):
    output = python_output(
        "-m", "mixprec", "selftest", "plain_c", MIXPREC_PLUGIN_PATH=str(build("-O3"))
    )
    assert "plain_c: ok" in output


def test_loading_a_fast_math_build_leaves_subnormals_on(build):
    program = "result = [mixprec.backends()[-1], (torch.tensor(2.0**-126) / 2).item()]"
    assert evaluate(program, build("-O2", "-ffast-math")) == ["plain_c", 2.0**-127]
