"""A worked example of a model of one's own, on the public API alone: dense layers that learn the identity.

    meshloom train toy --mesh all=8 --rules hidden_odd=all

Neighbouring layers name their widths differently, so one rule splits each matrix along one side only, and
the devices exchange activations once for every two layers. The model says nothing of any mesh.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import meshloom as ml


@dataclass(frozen=True, kw_only=True)
class Toy:
    """Each field is a setting, as in `--set model.hidden_odd=256`."""

    layers: int = 3
    io: int = 16
    hidden_even: int = 128
    hidden_odd: int = 128

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            if size < 1:
                raise ml.InputError(f"model.{name} is {size}. It must be 1 or more.")

    def init(self, key: jax.Array) -> dict[str, list[ml.Param]]:
        hidden = ["hidden_odd" if n % 2 else "hidden_even" for n in range(1, self.layers + 1)]
        matrices = []
        for number, dims in enumerate(itertools.pairwise(["io", *hidden, "io"])):
            inputs, outputs = (getattr(self, dim) for dim in dims)
            values = jax.random.normal(jax.random.fold_in(key, number), (inputs, outputs))
            matrices.append(ml.Param(values * inputs**-0.5, dims))
        return {"dense": matrices}

    def loss(self, model: dict[str, list[ml.Param]], batch: jax.Array, ctx: Any) -> ml.Loss:
        x = batch.astype(ctx.dtype)
        for matrix in model["dense"]:
            x = ctx.constrain(x @ ctx.weight(matrix), f"batch {matrix.dims[1]}")
            x = x if matrix.dims[1] == "io" else jax.nn.gelu(x)
        errors = jnp.square(x.astype(jnp.float32) - batch)
        # A sum and its weight, and not a mean, so that no way of cutting the batch can change the result.
        return ml.Loss(total=errors.sum(), weight=jnp.float32(errors.size))

    def batch(self, step: int, *, size: int, seed: int) -> np.ndarray:
        """A function of the step, so that a resumed run reads what an unbroken one would."""
        return np.random.default_rng([seed, step]).standard_normal((size, self.io), np.float32)
