"""What importing mixprec needs of torch, and what it adds to the process."""

from support.process import python_output

SCRIPT = """
import torch

real, torch.__version__ = torch.__version__, "2.8.0+cpu"
try:
    import mixprec
except ImportError as error:
    print(error)

torch.__version__ = real
import mixprec

torch.set_num_threads(2)
x = torch.ones(256, 256)
assert torch.equal(torch.ops.mp.bf16_linear(x, x), x @ x)
files = {line.split()[-1] for line in open("/proc/self/maps")}
print(*(file for file in files if any(f"/lib{n}omp" in file for n in ("", "g", "i"))))
"""


def test_an_old_torch_is_refused_and_a_new_one_shares_its_openmp_runtime():
    refusal, runtimes = python_output("-c", SCRIPT).splitlines()
    assert "found 2.8.0+cpu; run: pip install --upgrade 'torch>=2.9'" in refusal
    assert len(runtimes.split()) == 1, runtimes
