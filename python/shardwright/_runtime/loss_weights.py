"""Guesses the gradients that a staged step's outputs will get, from those of the steps before.

The caller's loss is commonly a weighted sum of the outputs that are single numbers, with the same
weights at each step but for a common factor.
"""

import math
from collections.abc import Mapping

from torch import Tensor

Weights = Mapping[int, Tensor | float]  # By the output's position.


def _number(x: Tensor | float) -> float:
    return 1.0 if isinstance(x, Tensor) and x.is_meta else float(x)


def _common_factor(guessed: Weights, found: Weights, exact: bool) -> Tensor | float | None:
    """Only a single weight that may have any factor leaves the device to run ahead."""
    if guessed.keys() != found.keys():
        return None
    if len(found) == 1 and not exact:
        return next(found[i] / guessed[i] for i in found)
    pairs = [(_number(guessed[i]), _number(found[i])) for i in found]
    factors = {now / before if before else math.nan for before, now in pairs}
    factor = factors.pop()
    return None if factors or not math.isfinite(factor) or (exact and factor != 1) else factor


class LossWeights:
    def __init__(self, loss: int | None, has_fp16: bool) -> None:
        """`loss` is the position of the module's own. In fp16, gradients that are scaled afterwards
        may have underflowed, so there the passes run at the real scale."""
        self._has_fp16 = has_fp16
        self._last: Weights | None = None if loss is None else {loss: 1.0}
        self._before: Weights | None = self._last
        self._is_first = True
        self.clears_late = False  # The loop clears its gradients between a call and `backward`.

    def note(self, found: Weights | None) -> None:
        """None stands for a loss of any other form."""
        self._before, self._last = found if self._is_first else self._last, found
        self._is_first = False

    def guess(self, exact: bool) -> Weights | None:
        """None unless the last two steps agree. An `exact` guess cannot be scaled afterwards."""
        before, last = self._before, self._last
        if exact and self._is_first:
            return None
        exact |= self._has_fp16
        if not before or not last or _common_factor(before, last, exact) is None:
            return None
        if len(last) == 1 and not exact:
            return dict.fromkeys(last, 1.0)
        numbers = {i: _number(x) for i, x in last.items()}
        return numbers if all(x and math.isfinite(x) for x in numbers.values()) else None

    def factor(self, guessed: Weights, found: Weights | None, exact: bool) -> Tensor | float | None:
        """What makes the gradients for the guess right, if anything does."""
        return _common_factor(guessed, found, exact or self._has_fp16) if found else None
