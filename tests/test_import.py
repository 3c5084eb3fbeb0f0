"""What importing mixprec needs of torch."""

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
"""


def test_an_old_torch_is_refused_and_leaves_nothing_half_imported():
    assert "found 2.8.0+cpu; run: pip install --upgrade 'torch>=2.9'" in python_output("-c", SCRIPT)
