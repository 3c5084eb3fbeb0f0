"""The user's work, done alike on every copy of the model."""

import contextlib
import copy
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from mixprec._tools.checkpoints.random_state import GENERATORS
from mixprec._tools.compare import calls
from mixprec._tools.compare.outcomes import Outcome, Scores, Values


class Work:
    """Each run starts from the random state that the user had."""

    def __init__(self, run: Callable[[Any], object], training: bool) -> None:
        self._run, self.training = run, training
        self._random = [(each, each.get()) for each in GENERATORS.values()]
        self.called: set[str] = set()  # the modules that it calls itself
        # Fused dropout draws other masks than stock's, and those are no error.
        self.has_dropout = False
        self.remarks: list[str] = []

    def inside(self, block: Callable[[Any], Any]) -> "Work":
        """`block` decorates the user's function. A backward pass stays outside."""
        other = copy.copy(self)
        other._run = block(self._run)
        return other

    def reset_random_state(self) -> None:
        for generator, state in self._random:
            generator.set(state)

    @contextlib.contextmanager
    def setting(self) -> Iterator[None]:
        self.reset_random_state()
        with torch.set_grad_enabled(self.training):
            yield

    def call(self, model: Module) -> object:
        """Only inside `setting`."""
        if not self.training:
            return self._run(model)
        model.zero_grad()
        loss = self._run(model)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(
                f"with training=True, run must return one loss that needs a gradient, got {got}"
            )
        loss.backward()
        return None

    def rehearse(self, model: Module) -> None:
        """Finds out, on a stock copy, what a run does."""
        with self.setting(), calls.outermost_calls(model) as self.called:
            before = torch.get_rng_state()
            self.call(model)
            self.has_dropout = self.training and not torch.equal(before, torch.get_rng_state())
        if not self.called:
            raise ValueError("run did not call the model that it was given; use its argument")
        if not self.has_dropout:
            return
        try:
            self.observe(model)
            self.remarks.append("Gradients were compared with dropout off.")
        except Exception:  # Some models give a loss only in training mode.
            self.has_dropout = False
            self.remarks.append("The run fails in eval mode, so errors may include dropout's.")

    def observe(self, model: Module) -> Outcome:
        scores = Scores()
        with self.setting(), contextlib.ExitStack() as stack:
            if not self.training:
                called = [x for x in model.named_modules() if x[0] in self.called]
                stack.enter_context(calls.watching(called, scores))
            if self.has_dropout:
                stack.enter_context(calls.without_dropout(model))
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "the compiled .* prepares for a backward pass")
            start = time.perf_counter()
            result = self.call(model)
            seconds = time.perf_counter() - start
        gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
        return Outcome(gradients if self.training else {}, Values.of(result), scores, seconds)
