"""Scoring a model on every example of some batches, once each."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from meshloom.data.batches import Batches, Microbatches
from meshloom.nn.context import Context
from meshloom.training.feed import prefetched
from meshloom.training.metrics import LossFunction, measure, report


class Evaluator:
    def __init__(
        self, loss: LossFunction, ctx: Context, *, on_batch: Callable[[], None] = lambda: None
    ) -> None:
        self._layout, self._on_batch = ctx.layout, on_batch
        self._measure = jax.jit(
            functools.partial(measure, loss, ctx=ctx), out_shardings=ctx.layout.replicated
        )

    def __call__(self, model: Any, batches: Batches | Sequence[Microbatches]) -> dict[str, Any]:
        total = None
        for microbatches in prefetched(lambda step: self._feed(batches[step]), range(len(batches))):
            for microbatch in microbatches:
                self._on_batch()
                # Added up in 64 bits, which a long evaluation needs to count exactly.
                sums = jax.tree.map(_widen, jax.device_get(self._measure(model, microbatch)))
                total = sums if total is None else jax.tree.map(np.add, total, sums)
        assert total is not None
        return report(total)

    def _feed(self, batch: Microbatches) -> list[Any]:
        arrays = batch.arrays
        passes = zip(*arrays.values(), strict=True)
        return [self._layout.place_batch(dict(zip(arrays, rows, strict=True)), axis=0) for rows in passes]


def _widen(x: np.ndarray) -> np.ndarray:
    return x.astype(np.int64 if x.dtype.kind in "biu" else np.float64)
