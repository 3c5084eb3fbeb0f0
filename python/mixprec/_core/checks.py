"""Checks of the arguments that public functions share. Their errors name the argument."""

from typing import Any

import torch


def gist(message: object) -> str:
    """The start of another library's message, on one line. Dynamo's go on for pages."""
    return " ".join(str(message).strip().partition("\n\n")[0].split())[:300]


def check_integer(name: str, value: Any, lowest: int, highest: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not lowest <= value <= highest:
        raise ValueError(f"{name} must be from {lowest} to {highest}, got {value}")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def check_between(name: str, value: float, low: float, high: float) -> None:
    if not isinstance(value, (int, float)) or not low < value < high:
        raise ValueError(f"{name} must be a number above {low} and below {high}, got {value!r}")


def check_count(name: str, value: int) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
