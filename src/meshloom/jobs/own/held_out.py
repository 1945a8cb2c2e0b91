"""The held-out datasets of a user's own model, from its method `eval_data`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from meshloom.errors import require
from meshloom.mesh.param import dotted


@dataclass(frozen=True, eq=False)
class HeldOut:
    arrays: Any
    """A pytree like a batch, with any number of rows."""
    batches: list[np.ndarray]
    """The numbers of each batch's rows, which the mesh does not change."""

    def take(self, rows: np.ndarray) -> Any:
        return jax.tree.map(lambda x: x[rows], self.arrays)

    def batch_of_each_size(self) -> list[np.ndarray]:
        return list({len(rows): rows for rows in self.batches}.values())


def has_eval_data(problem: Any) -> bool:
    return callable(getattr(problem, "eval_data", None))


def held_out_of(problem: Any, *, like: Any, batch: int, max_examples: int | None) -> dict[str, HeldOut]:
    """`like` is a training batch, whose structure tells one dataset from a dict of several."""
    if not has_eval_data(problem):
        return {}
    source = f"{type(problem).__name__}.eval_data()"
    given = problem.eval_data()
    structure: Any = jax.tree.structure(like)
    is_several = isinstance(given, Mapping) and jax.tree.structure(given) != structure
    datasets = given if is_several else {"eval": given}
    require(
        datasets and all(jax.tree.structure(arrays) == structure for arrays in datasets.values()),
        f"{source} must give arrays as a batch has them, {jax.tree.map(np.shape, like)}, with any number of "
        "rows, or a dict of such datasets by name.",
    )
    held_out = {}
    for name, arrays in datasets.items():
        require(
            isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name),
            f"{source} calls a dataset {name!r}. Use letters, digits, dots, hyphens and underscores.",
        )
        arrays = jax.tree.map(np.asarray, arrays)
        count = _row_count(arrays, where=f"{source}, dataset {name}")
        rows = _sample(count, max_examples)
        held_out[name] = HeldOut(arrays, np.split(rows, range(batch, len(rows), batch)))
    return held_out


def _row_count(arrays: Any, *, where: str) -> int:
    shapes = {dotted(path) or "the array": x.shape for path, x in jax.tree.leaves_with_path(arrays)}
    counts = {shape[0] if shape else 0 for shape in shapes.values()}
    listing = ", ".join(f"{path} has the shape {shape}" for path, shape in shapes.items())
    require(len(counts) == 1 and min(counts), f"{where}: {listing}. Give all the same rows, and one or more.")
    return min(counts)


def _sample(count: int, size: int | None) -> np.ndarray:
    if size is None or size >= count:
        return np.arange(count)
    # Unlike a Generator's, this stream is the same in every version of NumPy.
    return np.sort(np.random.RandomState(0).permutation(count)[:size])
