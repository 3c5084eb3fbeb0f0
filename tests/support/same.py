"""Checks that nothing has changed."""

import torch


def cloned_state(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
