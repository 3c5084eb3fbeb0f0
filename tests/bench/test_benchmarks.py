"""Every benchmark runs at a tiny size, with no download. Their times are not judged."""

import platform

import pytest
from PIL import Image

from bench import results, tables
from bench.__main__ import summaries
from support.process import python_output

# The AMX estimate needs AVX-512, so tests/isa runs it on Bochs.
NAMES = [name for name in summaries() if name not in ("docs", "amx")]
if platform.machine() != "x86_64":
    NAMES.remove("roofline")  # Its loops are x86 assembly.
TIMED = ["conv", "executor", "gemm", "gemv", "inference", "linear", "optimizer", "overhead"]
TIMED += ["compiled", "lstm", "ranks", "training"]
STOCK = ["stock-fp32", "stock-bf16"]
# Torch is imported once for all of them.
SCRIPT = """
import ast, sys
from bench.__main__ import main
for arguments in ast.literal_eval(sys.argv[1]):
    main(arguments)
"""


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    photographs = [str(folder / f"{index}.png") for index in range(2)]
    for file in photographs:
        Image.effect_mandelbrot((32, 32), (-2, -1, 1, 1), 20).save(file)
    own = {
        "agreement": ["--images", *photographs],
        "captures": ["--only=SmolLM2|MiniLM"],
        "choosing": ["--only=MiniLM"],
        "compiled": ["--only=MiniLM.*padded|generating", "--peers", *STOCK, "onnxruntime"],
        "convergence": [
            "--ours=int8-training-8-bit-state",
            "--seeds=1",
            f"--plot={folder}/plot.png",
        ],
        "gradients": ["--only=GPT-2", "--ours", "fp8", "int8-training"],
        "training": ["--only=Distil|GPT|LoRA|18|MLP|CNN"],
        "gemm": ["--peers", *STOCK, "quantize_dynamic", "onnxruntime"],
        "linear": ["--ours", "bf16", "fp8-delayed", "fp8-block", "accelerate-tensors"],
        "loading": ["--only=GPT-2", "--ours=int8"],
        "loss": ["--ours=bf16-compiled", "--peers", *STOCK, "linear_cross_entropy"],
        "memory": ["--only=Saved|GPT-2|layer, 512 ", "--ours", "stock-fp32", "bf16", "fp8"],
    }
    shared = ["--tiny", "--budget=0", "--threads=1", "--cpu=Toy", f"--results={folder}"]
    commands = [[name, *shared, *own.get(name, [])] for name in NAMES]
    python_output("-c", SCRIPT, repr(commands), HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(folder))
    runs = {name: results.load(folder / f"toy/{name}-tiny.json") for name in NAMES}
    return {name: run.rows for name, (run,) in runs.items()}


@pytest.mark.parametrize("name", NAMES)
def test_each_row_has_figures_and_a_label_of_its_own(rows, name):
    assert all(row.values or row.against for row in rows[name])
    assert len({row.label for row in rows[name]}) == len(rows[name]) > 0


@pytest.mark.parametrize("name", NAMES)
def test_every_speed_is_compared_with_best_stock(rows, name):
    for row in rows[name]:
        is_timed = name in TIMED or (
            name in ("loss", "experts") and not row.work.endswith(("memory", "size"))
        )
        assert (tables.BEST_STOCK in tables.with_best_stock(row).against) == is_timed


def test_a_side_that_cannot_run_a_work_is_left_out(rows):
    assert [row.ours for row in rows["overhead"] if "gradients" in row.work] == ["bf16", "fp8"]


def test_int8_has_less_error_than_quantize_dynamic(rows):
    errors = rows["error"][0].values
    assert 0 < errors["int8, %"] < errors["int8-per-row, %"] < errors["quantize_dynamic, %"]


def test_low_precision_saves_a_half_or_a_quarter_for_backward(rows):
    saved = rows["memory"][0].values
    assert saved == {"stock-fp32, MB": 12.6, "bf16, MB": 6.3, "fp8, MB": 3.1}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX2 is x86's")
def test_the_entry_holds_both_sides_to_avx2(tmp_path):
    script = SCRIPT + "import torch; print(torch.backends.cpu.get_cpu_capability())"
    command = ["error", "--isa", "avx2", "--tiny", "--threads", "1"]
    destination = ["--cpu", "Toy 9", "--results", str(tmp_path)]
    assert python_output("-c", script, repr([command + destination])).split()[-1] == "AVX2"
    (run,) = results.load(tmp_path / "toy-9/error-tiny.json")
    assert (run.cpu, run.isa, run.backend, run.threads) == ("Toy 9", "avx2", "avx2", 1)
    assert run.command == "python -m bench " + " ".join(command)
