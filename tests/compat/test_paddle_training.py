"""A whole job through Paddle's calls: build a plug-in, select it, and train on Fashion-MNIST."""

from pathlib import Path

import pytest

from support.plugins import compile_library, evaluate
from support.process import ROOT, python_output


@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(),
    reason="needs Debian's package dataset-fashion-mnist",
)
def test_training_on_a_plug_in(tmp_path):
    include_dir = python_output("-m", "mixprec", "include-dir").strip()
    source = ROOT / "examples/plugin/plain_c.c"
    compile_library(tmp_path / "plain_c.so", "-O3", "-I", include_dir, source)
    program = """
        import sys
        sys.path += ["examples", "tests/compat"]
        import paddle_training
        result = paddle_training.main()
    """
    runs = evaluate(program, tmp_path)
    for name, run in runs.items():
        assert run["top1"] > 0.7 and run["top5"] > 0.98, name
        assert run["top1"] == pytest.approx(runs["products in fp32"]["top1"], abs=0.01)
    assert runs["compiled"]["kernels"] == runs["fp16"]["kernels"] == ["gemm_f32_8x8_plain_c"]
    assert runs["products in fp32"]["kernels"] == []
