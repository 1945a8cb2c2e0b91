"""Running a model over every example of some batches, once each."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from meshloom.data.batches import Batches, Microbatches
from meshloom.errors import NotFiniteError
from meshloom.mesh.compiler import jit_on
from meshloom.mesh.cpu_memory import keeping_freed_memory
from meshloom.mesh.local import place_batch
from meshloom.nn.context import Context
from meshloom.training.feed import prefetched, with_max_fills
from meshloom.training.metrics import Metrics, report


class Outputs(NamedTuple):
    """A model's outputs for each label of a batch. All start with [rows, labels]."""

    values: jax.Array
    numbers: jax.Array
    """Each label's number in the whole dataset."""
    mask: jax.Array


Forward = Callable[[Any, Any, Context], tuple[Metrics, Outputs | None]]


class Evaluation(NamedTuple):
    figures: dict[str, Any]
    outputs: np.ndarray
    """The values for all labels, in the order of their numbers. Every process has them."""


class Evaluator:
    def __init__(self, forward: Forward, ctx: Context, *, deterministic: bool = False) -> None:
        def run(model: Any, batch: Any) -> tuple[Metrics, Outputs | None]:
            with ctx.precision():
                return forward(model, batch, ctx)

        self._layout = ctx.layout
        self._run = jit_on(
            ctx.layout,
            run,
            deterministic=deterministic,
            saves_memory=ctx.saves_memory,
            out_shardings=ctx.layout.replicated,
        )

    @keeping_freed_memory()
    def __call__(
        self,
        model: Any,
        batches: Batches | Sequence[Microbatches],
        *,
        on_batch: Callable[[int, int], None] | None = None,
        condense: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda values, numbers: values,
    ) -> Evaluation:
        """`on_batch` is told how many batches are done, and how many there are.

        `condense` gives what is kept of a batch's outputs.
        """
        total = None
        numbers = []
        values = []
        on_host = prefetched(lambda step: _microbatches(batches[step]), range(len(batches)))
        for done, microbatches in enumerate(on_host, start=1):
            for microbatch in microbatches:
                placed = place_batch(self._layout, microbatch, axis=0)
                metrics, outputs = jax.device_get(self._run(model, placed))
                # Added up in 64 bits, which a long evaluation needs to count exactly.
                sums = jax.tree.map(_widen, metrics)
                total = sums if total is None else jax.tree.map(np.add, total, sums)
                if outputs is not None:
                    real = outputs.values[outputs.mask]
                    if not np.isfinite(real).all():
                        raise NotFiniteError("output")
                    numbers.append(outputs.numbers[outputs.mask])
                    values.append(condense(real, numbers[-1]))
                if not math.isfinite(report(sums)["loss"] or 0):
                    raise NotFiniteError("loss")
            if on_batch:
                on_batch(done, len(batches))
        assert total is not None
        if not values:
            return Evaluation(report(total), np.zeros(0))
        order = np.concatenate(numbers).argsort()
        return Evaluation(report(total), np.concatenate(values)[order])


def _microbatches(batch: Microbatches) -> list[Any]:
    arrays = with_max_fills(batch)
    count = len(jax.tree.leaves(arrays)[0])
    return [jax.tree.map(operator.itemgetter(n), arrays) for n in range(count)]


def _widen(x: np.ndarray) -> np.ndarray:
    return x.astype(np.int64 if x.dtype.kind in "biu" else np.float64)
