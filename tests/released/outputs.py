"""Compares an output with the one that version 1 computed."""

import torch
from torch.testing import assert_close

from released.write_unrounded import FILES
from support.contract import relative_error

UNROUNDED = torch.load(FILES / "unrounded.pt")


def assert_as_released(name, output, released):
    if name not in UNROUNDED:
        assert_close(output, released, rtol=1e-4, atol=1e-5)
        return
    # Version 1 rounded these inputs in another way. Over a few hundred values, two roundings that
    # are equally good differ by up to a tenth.
    exact = UNROUNDED[name].double()
    assert 0 < relative_error(output, exact) < 1.15 * relative_error(released, exact)
