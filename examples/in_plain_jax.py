"""A model that is a dict of arrays, with dropout that no layout changes."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

import meshloom as ml


@dataclass(frozen=True)
class Regression:
    width: int = 64
    paths: ClassVar = {"up": "embed mlp", "down": "mlp _"}

    def init(self, key: jax.Array) -> dict[str, jax.Array]:
        up, down = jax.random.split(key)
        return {
            "up": jax.random.normal(up, (8, self.width)) / 3,
            "down": jax.random.normal(down, (self.width, 1)) / 8,
        }

    def loss(self, model: dict[str, jax.Array], batch: Any, ctx: Any) -> ml.Loss:
        kept = jax.vmap(lambda key: jax.random.bernoulli(key, 0.95, (self.width,)))(ctx.keys(batch["number"]))
        hidden = ctx.constrain(jax.nn.gelu(batch["x"] @ model["up"]) * kept / 0.95, "batch mlp")
        errors = jnp.square(hidden @ model["down"] - batch["y"])
        return ml.Loss(errors.sum(), jnp.float32(errors.size))

    def batch(self, step: int, *, size: int, seed: int) -> dict[str, np.ndarray]:
        x = np.random.default_rng([seed, step]).standard_normal((size, 8), np.float32)
        return {"x": x, "y": np.sin(x).sum(axis=1, keepdims=True), "number": np.arange(size)}

    def optimizer(self) -> optax.GradientTransformation:
        return optax.adamw(1e-2)


if __name__ == "__main__":
    config = ml.recipe(Regression(), steps=200, batch=64)
    assert ml.verify(config, ["data=1", "fsdp=2,tensor=2"])["same"]
    print(ml.run(config.override({"execution.mesh": "fsdp=2,tensor=2"})).metrics["loss"])
