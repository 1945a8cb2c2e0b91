"""Getting batches from the host to the devices, ahead of the step that needs them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np

from meshloom.data.batches import Microbatches
from meshloom.errors import require
from meshloom.nn.inputs import Tokens

A = TypeVar("A")
B = TypeVar("B")

_PREFETCH_DEPTH = 2


def prefetched(function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """`map`, on a thread that stays a few items ahead. `function` must leave the devices alone.

    As a program first runs, cuDNN captures the GPU's stream, and a copy from another thread would fail it.
    """
    pending: deque[Future[B]] = deque()
    pool = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > _PREFETCH_DEPTH:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def stack_steps(
    batches: Sequence[Any], *, microbatches: int, shards: int, local_shards: Sequence[int]
) -> Any:
    """The batches of one dispatch, as [steps, microbatches, rows], with the rows of the `local_shards`."""
    if isinstance(batches[0], Microbatches):
        # Padding several steps to one shape moves rows between shards, so their fills are then unknown.
        steps = [with_max_fills(batches[0])] if len(batches) == 1 else [batch.arrays for batch in batches]
        return jax.tree.map(_stack_padded, *steps)
    rows = {np.shape(x)[0] if np.ndim(x) else 0 for x in jax.tree.leaves(batches)}
    require(
        len(rows) == 1 and min(rows) > 0 and min(rows) % (microbatches * shards) == 0,
        f"A batch's arrays have {' and '.join(map(str, sorted(rows)))} rows. They must all have the same "
        f"number, a multiple of {microbatches * shards} ({microbatches} microbatches on {shards} shards). "
        "Choose such a --batch, or pad with rows of weight 0.",
    )

    def stack(*arrays: np.ndarray) -> np.ndarray:
        rest = np.shape(arrays[0])[1:]
        by_shard = np.stack(arrays).reshape(len(arrays), microbatches, shards, -1, *rest)
        return by_shard[:, :, list(local_shards)].reshape(len(arrays), microbatches, -1, *rest)

    return jax.tree.map(stack, *batches)


def with_max_fills(batch: Microbatches) -> Any:
    """The arrays, with each of their `Tokens` told how full it is."""
    fills = iter(batch.max_fills)

    def is_tokens(part: Any) -> bool:
        return isinstance(part, Tokens)

    def tell(part: Any) -> Any:
        return replace(part, max_fill=next(fills)) if is_tokens(part) else part

    return jax.tree.map(tell, batch.arrays, is_leaf=is_tokens) if batch.max_fills else batch.arrays


def _stack_padded(*arrays: np.ndarray) -> np.ndarray:
    stacked = np.zeros((len(arrays), *np.max([x.shape for x in arrays], axis=0)), arrays[0].dtype)
    for step, x in enumerate(arrays):
        stacked[step, : x.shape[0], : x.shape[1]] = x
    return stacked
