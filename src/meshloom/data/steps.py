"""Where in the order of examples each step starts and stops."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from meshloom.data.hashing import Ints

_AHEAD = 1 << 14


@dataclass(frozen=True)
class ByExamples:
    size: int
    total: int

    def __len__(self) -> int:
        return -(-self.total // self.size)

    def span(self, step: int) -> tuple[int, int]:
        return step * self.size, min((step + 1) * self.size, self.total)


class ByTokens:
    """A step takes the next examples for as long as their tokens fit, and always at least one.

    `lengths(start, stop)` reads the index. The run ends after `steps` steps, or else after `total` examples.
    """

    def __init__(
        self, tokens: int, lengths: Callable[[int, int], Ints], *, steps: int | None, total: int | None
    ) -> None:
        self._tokens = tokens
        self._lengths = lengths
        self._total = total
        self._starts = [0]
        while steps is None and self._starts[-1] != total:
            self._extend()
        self._steps = steps or len(self._starts) - 1
        first = min(self._steps, 16)
        self.size = max(round(self.span(first - 1)[1] / first), 1)
        """How many examples a step has, about."""

    def __len__(self) -> int:
        return self._steps

    def span(self, step: int) -> tuple[int, int]:
        while len(self._starts) < step + 2:
            self._extend()
        return self._starts[step], self._starts[step + 1]

    def _extend(self) -> None:
        start = self._starts[-1]
        stop = start + self._tokens + _AHEAD  # No example is empty, so these hold more than a step.
        stop = min(stop, self._total or stop)
        before = np.concatenate([[0], self._lengths(start, stop).cumsum()])
        done = 0
        while done < stop - start:
            done = max(int(np.searchsorted(before, before[done] + self._tokens, side="right")) - 1, done + 1)
            if start + done < stop or stop == self._total:  # Otherwise the next example might fit too.
                self._starts.append(start + done)


Steps = ByExamples | ByTokens
