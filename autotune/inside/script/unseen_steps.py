"""Counting steps that call no backward() in Python: by autograd.grad, or compiled whole."""

import torch

from autotune.inside.driver.optimizers import optimizers
from autotune.inside.hooks.follower import follower
from autotune.wire.applying import LoaderMark


class UnseenSteps:
    """They show as a change of the weights. Failing that, each batch of ``loader`` is a step."""

    def __init__(self) -> None:
        self.loader: LoaderMark | None = None
        self._has_counted = False
        self._weights_version: int | None = None

    def before_batch(self, mark: LoaderMark, is_first: bool) -> None:
        """Between two passes, weights may also change because a checkpoint is loaded."""
        ledger = follower.ledger
        if ledger.has_stepped and not (self._has_counted or self.loader):  # they can be seen
            return
        before, self._weights_version = self._weights_version, optimizers.weights_version()
        have_changed = not is_first and before is not None and before != self._weights_version
        if ledger.waiting[mark] and (have_changed or mark == self.loader):
            self._has_counted = True
            optimizers.has_stepped |= have_changed
            follower.begin_backward()
            follower.backward(torch.empty(0, device=optimizers.weights_device()))


unseen_steps = UnseenSteps()
