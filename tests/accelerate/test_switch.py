import warnings

import pytest
import torch

import mixprec
from mixprec._accelerate import native, overrides, switch
from mixprec._ops import recording
from support.interrupts import interrupted
from support.process import run_python


def is_ours(dtype=torch.bfloat16):
    x = torch.ones(3, 3, dtype=dtype)
    with recording() as products:
        assert (x @ x == 3).all()
    return bool(products)


def test_calls_are_counted_and_undone_in_any_order():
    assert not is_ours()
    first, second = mixprec.accelerate(force=True), mixprec.accelerate(force=True)
    first.undo()
    first.undo()
    assert is_ours()
    second.undo()
    assert not is_ours()


def test_an_exception_undoes_a_with_block():
    with pytest.raises(KeyError), mixprec.accelerate(force=True):
        assert is_ours()
        raise KeyError
    assert not is_ours()


def test_native_kernels_are_left_alone_unless_forced(monkeypatch):
    monkeypatch.setattr(switch, "stock_is_native", lambda dtype: dtype is torch.bfloat16)
    with mixprec.accelerate() as acceleration:
        assert acceleration.dtypes == (torch.float16,)
        with mixprec.accelerate(force=True):
            assert is_ours()
        assert is_ours(torch.float16)
        assert not is_ours()


@pytest.fixture
def pretend(monkeypatch):
    """Makes the CPU another one, whose 16-bit dtypes oneDNN all claims."""

    def pretend(vendor, features, fp16_tiles=False):
        monkeypatch.setattr(native._C, "cpu", lambda: (vendor, set(features.split()), 0))
        monkeypatch.setattr(torch.cpu, "_is_amx_fp16_supported", lambda: fp16_tiles)
        for name in ("_is_mkldnn_bf16_supported", "_is_mkldnn_fp16_supported"):
            monkeypatch.setattr(torch.ops.mkldnn, name, lambda: True)
        for name in ("_has_instructions", "_instructions_pay"):
            monkeypatch.setattr(native, name, getattr(native, name).__wrapped__)

    for name in ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"):
        monkeypatch.delenv(name, raising=False)
    return pretend


def taken_over():
    with mixprec.accelerate() as acceleration:
        return " ".join(str(dtype).removeprefix("torch.") for dtype in acceleration.dtypes)


AMX = "avx512f avx512_bf16 amx_bf16 amx_permission"


@pytest.mark.parametrize(
    "cpu, expected",
    [
        (("intel", "avx512f"), "bfloat16 float16"),
        (("intel", "avx512f avx512_bf16"), "bfloat16 float16"),
        (("intel", "avx512f avx512_bf16 amx_bf16", True), "bfloat16 float16"),
        (("intel", "avx2 avx_vnni"), "bfloat16 float16"),
        (("intel", AMX), "float16"),
        (("intel", AMX, True), ""),
        (("amd", "avx512f avx512_bf16"), "float16"),
        (("arm", "neon bf16"), ""),
        (("apple", "neon bf16"), "bfloat16"),
    ],
)
def test_stock_keeps_only_the_dtypes_whose_instructions_pay(pretend, cpu, expected):
    pretend(*cpu)
    assert taken_over() == expected


def test_a_disabled_or_limited_onednn_is_not_native(pretend, monkeypatch):
    pretend("intel", AMX, True)
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.mkldnn, "enabled", False)
        assert taken_over() == "bfloat16 float16"
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "avx512_core")
    assert "bfloat16" in taken_over()


def test_an_interrupt_at_any_line_leaves_it_on_or_off(monkeypatch):
    # Two operators run every line that all of them do.
    makers = dict(list(overrides.KERNELS._makers.items())[5:7])
    assert ("mm", "CPU") in makers
    monkeypatch.setattr(overrides, "KERNELS", overrides._Overrides(makers))

    def call(handles):
        handles.append(mixprec.accelerate(force=True))
        with handles[0]:
            pass

    with warnings.catch_warnings():
        for handles in interrupted(list, call):
            assert handles or not is_ours()
            with mixprec.accelerate(force=True):
                assert is_ours()
            for handle in handles:
                handle.undo()
            assert not is_ours()


def test_no_kernel_is_freed_and_their_number_is_bounded(monkeypatch):
    kernels = overrides._Overrides({("mm", "CPU"): overrides.KERNELS._makers["mm", "CPU"]})
    monkeypatch.setattr(overrides, "KERNELS", kernels)
    monkeypatch.setattr(overrides, "_MAX_INSTALLATIONS", 3)
    monkeypatch.setattr(overrides.threading, "enumerate", lambda: [overrides.current_thread()])
    installed = []
    for _ in range(5):
        with mixprec.accelerate(force=True):
            assert is_ours()
        assert not is_ours()
        installed.append(kernels.is_installed())
    assert installed == [False, False, True, True, True]
    assert len(kernels._kept) == 3
    overrides.unregister(kernels._library)


def test_force_must_be_a_flag():
    with pytest.raises(TypeError, match="force"):
        mixprec.accelerate(force="yes")


def test_no_warning_no_trace_and_no_crash_among_threads():
    script = """
import threading, torch, mixprec
stock = torch._C._dispatch_dump("aten::mm")
with mixprec.accelerate(force=True):
    assert torch._C._dispatch_dump("aten::mm") != stock
assert torch._C._dispatch_dump("aten::mm") == stock

right = []
def work(dtype):
    x = torch.ones(64, 64, dtype=dtype)
    right.append(all((x @ x == 64).all() for _ in range(300)))
threads = [threading.Thread(target=work, args=(d,)) for d in [torch.float32, torch.bfloat16] * 2]
with mixprec.accelerate(force=True):
    for thread in threads:
        thread.start()
while any(thread.is_alive() for thread in threads):
    with mixprec.accelerate(force=True):
        threads[0].join(0.001)
    threads[0].join(0.001)
assert right == [True] * 4
"""
    result = run_python("-W", "error::UserWarning", "-c", script)
    assert (result.returncode, result.stderr) == (0, "")


def test_threads_that_threading_did_not_start_survive_an_undo():
    script = """
import _thread, sys, time, torch, mixprec
from mixprec._accelerate import overrides
x, right = torch.ones(64, 64).bfloat16(), []

def work():
    right.append(all((x @ x == 64).all() for _ in range(50)))

# TorchScript runs a fork on a C++ thread, whose first call then waits for the GIL.
start = torch.jit.CompilationUnit('''
def multiply(x):
    return x @ x
def start(x):
    return torch.jit._fork(multiply, x)
''').start
sys.setswitchinterval(5)
with mixprec.accelerate(force=True):
    future, until = start(x), time.monotonic() + 0.2
    while time.monotonic() < until:
        pass
assert (future.wait() == 64).all()
sys.setswitchinterval(0.005)

with mixprec.accelerate(force=True):
    _thread.start_new_thread(work, ())
    while not right:
        time.sleep(0.001)
assert right == [True] and overrides.KERNELS.is_installed()
"""
    # glibc then overwrites freed memory, so that calling a freed kernel fails.
    poison = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0", "MALLOC_PERTURB_": "165"}
    result = run_python("-W", "ignore", "-c", script, **poison)
    assert (result.returncode, result.stderr) == (0, "")


def test_run_treats_a_script_as_python_does(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
import atexit, pickle, sys
class Own: pass
atexit.register(lambda: print(len(pickle.dumps(Own()))))
print(__name__, __file__, __spec__, sys.argv, sys.path)
raise ValueError("the script's own")
""")
    command = [str(script), "--", "--force", "-h", "two words"]
    ours, python = run_python("-m", "mixprec", "run", *command), run_python(*command)
    assert (ours.returncode, ours.stdout, ours.stderr) == (1, python.stdout, python.stderr)


def test_run_accelerates_and_passes_on_the_exit_code(tmp_path):
    (tmp_path / "__main__.py").write_text("""
import torch, mixprec
with mixprec._ops.recording() as products:
    torch.ones(2, 2).bfloat16() @ torch.ones(2, 2).bfloat16()
raise SystemExit(40 + len(products))
""")
    assert run_python("-m", "mixprec", "run", "--force", str(tmp_path)).returncode == 41


def test_run_names_a_missing_script():
    result = run_python("-m", "mixprec", "run", "absent.py")
    assert result.returncode == 2
    assert "absent.py" in result.stderr
