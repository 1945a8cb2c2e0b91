"""Choosing the few shapes of batch that a run compiles."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from meshloom.data.hashing import Ints

T = TypeVar("T", int, "BatchShape")

MAX_SHAPES = 8
COMPILE_COST = 30  # In steps: a further shape has to save this much work over the run.
_ATTENTION_SHARE = 0.15  # Of a position's work, roughly. Padding costs this much even when it is left out.
ALIGNMENT = 8


class BatchShape(NamedTuple):
    """How a step is cut: its microbatches, and what each shard of the batch has in one."""

    microbatches: int
    rows: int
    tokens: tuple[int, ...] = ()
    """The most real tokens, of one sequence or of a source and a target. Empty if rows are computed whole."""

    def holds(self, rows: int, tokens: Sequence[int]) -> bool:
        return rows <= self.rows and all(a <= b for a, b in zip(tokens, self.tokens, strict=False))


class Need(NamedTuple):
    """What one step takes."""

    rows: int
    """In all."""
    tokens: tuple[int, ...]
    """In its fullest microbatch of any shard."""


def choose_shapes(
    sample: Sequence[Need],
    *,
    widths: Ints,
    batch: int,
    shards: int,
    microbatches: int,
    steps: int,
    compile_cost: float,
    unpadding_cost: float = math.inf,
    multiple: int = ALIGNMENT,
) -> tuple[BatchShape, ...]:
    """The shapes, smallest first, that waste least on a run whose first steps are the `sample`.

    `unpadding_cost` is what it adds to a token's work to be moved between the rows and the tokens end to end.
    A shape is rounded up to a `multiple` of tokens.
    """
    parts = shards * microbatches
    row_multiple = max(multiple // int(widths.sum()), 1)

    def work(shape: BatchShape) -> float:
        positions = shape.rows * float(widths.sum())
        if not shape.tokens:
            return positions
        return _ATTENTION_SHARE * positions + (1 - _ATTENTION_SHARE + unpadding_cost) * sum(shape.tokens)

    def shape_for(need: Sequence[int]) -> BatchShape:
        rows, *tokens = map(int, need)
        rows = -(-rows // parts)
        whole = BatchShape(microbatches, rows + -rows % row_multiple)
        aligned = tuple(count + -count % multiple for count in tokens)
        return min(whole, whole._replace(tokens=aligned), key=work)

    needs = np.array(sorted(((rows, *tokens) for rows, tokens in sample), key=lambda x: work(shape_for(x))))
    most = needs.max(axis=0)
    if steps > len(needs):  # Allow for the worst step to expect, as if the counts were normal.
        expected_worst = np.round(needs.mean(axis=0) + needs.std(axis=0) * np.sqrt(2 * np.log(steps)))
        expected_worst[0] = min(expected_worst[0], batch)
        most = np.maximum(most, expected_worst)
    largest = shape_for(most)
    # Each candidate holds the cheapest steps, up to some quantile.
    quantiles = np.linspace(0, len(needs) - 1, 33).round().astype(int)
    candidates = {shape_for(need) for need in np.maximum.accumulate(needs)[quantiles]} - {largest}
    costs = {}
    for shape in (*candidates, largest):
        holds = [shape.holds(-(-rows // parts), tokens) for rows, tokens in sample]
        costs[shape] = np.where(holds, work(shape), math.inf)

    def cost(choice: set[BatchShape]) -> float:
        mean = np.min([costs[shape] for shape in (*choice, largest)], axis=0).mean()
        return mean * steps + len(choice) * compile_cost * work(largest)

    chosen = worth_keeping(candidates, cost=cost, fewer_than=MAX_SHAPES)
    return (*sorted(chosen, key=lambda shape: (work(shape), shape)), largest)


def worth_keeping(candidates: set[T], *, cost: Callable[[set[T]], float], fewer_than: int) -> set[T]:
    """Drops the one that is missed least, while that pays or there are too many."""
    chosen = candidates
    while chosen:
        fewer = min((chosen - {each} for each in sorted(chosen)), key=cost)
        if len(chosen) < fewer_than and cost(fewer) > cost(chosen):
            break
        chosen = fewer
    return chosen


def round_width(length: int, *, least: int) -> int:
    """A power of two, or above twice the `least` also three quarters of one, so that few are compiled."""
    width = max(1 << (length - 1).bit_length(), least)
    return width * 3 // 4 if 2 * least < length <= width * 3 // 4 else width


def fit_shape(need: Need, shapes: Sequence[BatchShape], *, widths: Ints, shards: int) -> BatchShape:
    """The smallest shape that holds a step. If none does, enough passes that are no larger than the last."""
    for shape in shapes:
        if shape.holds(-(-need.rows // (shape.microbatches * shards)), need.tokens):
            return shape
    microbatches, rows, tokens = shapes[-1]
    if tokens:  # The rows are then computed whole, so fewer fit in the same memory.
        rows = max(int(min(tokens // widths)), 1)
    return BatchShape(max(microbatches, -(-need.rows // (rows * shards))), rows)
