"""Everything that a step changes, created already sharded."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from meshloom.errors import require
from meshloom.mesh.layout import Layout
from meshloom.nn.module import module, static


@module
class State:
    step: jax.Array
    """How many steps are done."""
    seed: jax.Array
    model: Any
    optimizer_state: Any
    optimizer: optax.GradientTransformation = static()
    layout: Layout = static()


def init(
    make_model: Callable[[jax.Array], Any],
    optimizer: optax.GradientTransformation,
    layout: Layout | None = None,
    *,
    seed: int = 0,
) -> State:
    """The state before step 1. `make_model` takes a random key, and returns any pytree of weights.

    Those that are Params are split by the names of their dimensions, and each device computes only its part.
    """
    require(0 <= seed < 2**32, f"The seed is {seed}. It must be from 0 to {2**32 - 1}.")
    layout = layout or Layout()

    @jax.jit  # So that it is traced once, for its shapes and to run.
    def create(seed: jax.Array) -> State:
        model = layout.pad(make_model(jax.random.key(seed)))
        return State(jnp.zeros((), jnp.int32), seed, model, optimizer.init(model), optimizer, layout)

    layout.open()
    shapes = jax.eval_shape(create, np.uint32(seed))
    layout.check(shapes.model)
    return jax.jit(create, out_shardings=layout.storage(shapes))(np.uint32(seed))
