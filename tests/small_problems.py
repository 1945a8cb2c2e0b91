"""Models of a user's own that compile in a moment, for the tests of exact runs."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax

import meshloom as ml

VOCAB = 11


@dataclass(frozen=True)
class Words:
    """Predicts a word from another, with dropout and a loss of two terms whose weights differ by row."""

    rare_scale: float = 1.0
    """Of the gradient of the first word's embedding."""

    def init(self, key):
        table, up, down = jax.random.split(key, 3)
        return {
            "table": ml.Param(jax.random.normal(table, (VOCAB, 12)), ("vocab", "embed")),
            "up": ml.Param(0.3 * jax.random.normal(up, (2, 12, 140)), ("layer", "embed", "mlp")),
            "down": ml.Param(0.1 * jax.random.normal(down, (2, 140, 12)), ("layer", "mlp", "embed")),
            "bias": ml.Param(jnp.zeros(12), ("embed",)),
        }

    def loss(self, model, batch, ctx):
        table, up, down, bias = (ctx.weight(model[name]) for name in ("table", "up", "down", "bias"))
        x = table[batch["word"]] * jnp.where(batch["word"] == 0, self.rare_scale, 1)[:, None].astype(
            table.dtype
        )
        keep = jax.vmap(lambda key: jax.random.bernoulli(key, 0.9, (140,)))(ctx.keys(batch["number"]))
        for layer in range(2):
            x += (jnp.tanh(x @ up[layer]) * keep) @ down[layer] + bias[None]
        logits = (x @ table[1:].T).astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["next"])
        return {
            "words": ml.Loss((losses * batch["weight"]).sum(), batch["weight"].sum()),
            "size": ml.Loss(1e-3 * jnp.square(logits).sum(), jnp.float32(len(logits))),
        }

    def batch(self, step, *, size, seed):
        random = np.random.default_rng([seed, step])
        word = np.append(0, random.integers(1, VOCAB, size - 1))
        weight = random.integers(1, 5, size).astype("float32")
        return {"word": word, "next": word**2 % (VOCAB - 1), "weight": weight, "number": np.arange(size)}

    def eval_data(self):
        return self.batch(10**6, size=9, seed=0)


@dataclass(frozen=True)
class WithOptax(Words):
    """Its optimizer couples all the weights."""

    def optimizer(self):
        return optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.01))


def exact_config(mesh="data=1", settings=None, *, problem=None, **options):
    """23 rows in 8 groups, so that neither the groups nor the meshes divide anything."""
    options = {"steps": 6, "batch": 23, "exact": True, "dtype": "float32"} | options
    return ml.recipe(problem or Words(), mesh=mesh, set={"eval.every": None} | (settings or {}), **options)
