"""Everything that a step changes, created already sharded."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from meshloom.errors import require
from meshloom.mesh import processes
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import cast
from meshloom.nn.module import module, static
from meshloom.training.guard import Health


@module
class State:
    step: jax.Array
    """How many steps are done."""
    seed: jax.Array
    model: Any
    optimizer_state: Any
    health: Health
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
    processes.join()
    layout = layout or Layout()
    shardings = layout.storage(abstract_state(make_model, optimizer, layout))
    create = functools.partial(_create, make_model, optimizer, layout)
    return jax.jit(create, out_shardings=shardings)(np.uint32(seed))


def abstract_state(
    make_model: Callable[[jax.Array], Any], optimizer: optax.GradientTransformation, layout: Layout
) -> State:
    """The state's shapes and dtypes, with no memory behind them."""
    layout.open()
    state = jax.eval_shape(functools.partial(_create, make_model, optimizer, layout), np.uint32(0))
    layout.check(state.model)
    return state


def _create(
    make_model: Callable[[jax.Array], Any],
    optimizer: optax.GradientTransformation,
    layout: Layout,
    seed: jax.Array,
) -> State:
    model = layout.pad(make_model(jax.random.key(seed)))
    optimizer_state = optimizer.init(cast(model, jnp.float32))  # Also when the weights are narrower.
    step, seed = jnp.zeros((), jnp.int32), jnp.asarray(seed)
    return State(step, seed, model, optimizer_state, Health.init(), optimizer, layout)
