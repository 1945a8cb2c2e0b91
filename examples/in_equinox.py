"""A model in Equinox. Its arrays are trained, and its other leaves stay outside."""

from dataclasses import dataclass
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import meshloom as ml


@dataclass(frozen=True)
class Regression:
    width: int = 64
    paths: ClassVar = {r"0\.weight": "mlp embed", r"0\.bias": "mlp", r"1\.weight": "_ mlp"}

    def build(self, key: jax.Array) -> eqx.nn.MLP:
        return eqx.nn.MLP(8, 1, self.width, depth=1, activation=jax.nn.gelu, key=key)

    def init(self, key: jax.Array) -> eqx.nn.MLP:
        return eqx.filter(self.build(key), eqx.is_inexact_array)

    def loss(self, weights: eqx.nn.MLP, batch: Any, ctx: Any) -> ml.Loss:
        model = eqx.combine(weights, eqx.filter_eval_shape(self.build, jax.random.key(0)))
        errors = jnp.square(jax.vmap(model)(batch["x"]) - batch["y"])
        return ml.Loss(errors.sum(), jnp.float32(errors.size))

    def batch(self, step: int, *, size: int, seed: int) -> dict[str, np.ndarray]:
        x = np.random.default_rng([seed, step]).standard_normal((size, 8), np.float32)
        return {"x": x, "y": np.sin(x).sum(axis=1, keepdims=True)}

    def optimizer(self) -> optax.GradientTransformation:
        return optax.adamw(1e-2)


if __name__ == "__main__":
    config = ml.recipe(Regression(), steps=200, batch=64)
    assert ml.verify(config, ["data=1", "fsdp=2,tensor=2"])["same"]
    print(ml.run(config.override({"execution.mesh": "fsdp=2,tensor=2"})).metrics["loss"])
