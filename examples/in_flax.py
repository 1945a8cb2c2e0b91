"""A model in Flax NNX. Its parameters are trained, and its graph stays outside."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import meshloom as ml


class Mlp(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.up = nnx.Linear(8, width, rngs=rngs)
        self.down = nnx.Linear(width, 1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(nnx.gelu(self.up(x)))


@dataclass(frozen=True)
class Regression:
    width: int = 64
    paths: ClassVar = {r"up\.kernel": "embed mlp", r"up\.bias": "mlp", r"down\.kernel": "mlp _"}

    def init(self, key: jax.Array) -> nnx.State:
        return nnx.state(Mlp(self.width, nnx.Rngs(key)), nnx.Param)

    def loss(self, weights: nnx.State, batch: Any, ctx: Any) -> ml.Loss:
        graph = nnx.graphdef(nnx.eval_shape(lambda: Mlp(self.width, nnx.Rngs(0))))
        errors = jnp.square(nnx.merge(graph, weights)(batch["x"]) - batch["y"])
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
