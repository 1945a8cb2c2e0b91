"""Everything that a step changes, created already sharded."""

import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from meshloom.errors import require
from meshloom.mesh import processes
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import Param, cast, named_arrays, named_params, with_params
from meshloom.mesh.placement import (
    as_params,
    check_mesh,
    check_rules,
    for_own_model,
    idle_axes,
    pad_vocab,
    padded_shapes,
    stored_axes,
    stored_shardings,
)
from meshloom.nn.module import module, static
from meshloom.training.freezing import Frozen
from meshloom.training.guard import Health

log = logging.getLogger(__name__)

_LARGE_WEIGHT = 1 << 20  # Elements. A replicated weight of this size gets a warning.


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
    frozen: Frozen = static()


def init(
    make_model: Callable[[jax.Array], Any],
    optimizer: optax.GradientTransformation,
    layout: Layout | None = None,
    *,
    seed: int = 0,
    paths: Mapping[str, str] | None = None,
) -> State:
    """The state before step 1. `make_model` takes a random key, and returns any pytree of weights.

    Those that are Params are split by the names of their dimensions, and each device computes only its part.
    `paths` names the dimensions of others, as in `{r"up\\.kernel": "embed mlp"}`.
    """
    require(0 <= seed < 2**32, f"The seed is {seed}. It must be from 0 to {2**32 - 1}.")
    processes.join()
    layout = layout_for(make_model, layout or Layout(), paths or {})
    return Blueprint(make_model, optimizer, layout).create(seed=seed, given={})


def layout_for(make_model: Callable[[jax.Array], Any], layout: Layout, paths: Mapping[str, str]) -> Layout:
    """For a user's model: the layout with names for its plain arrays."""

    def make_checked_model() -> Any:
        model = make_model(jax.random.key(0))
        for path, leaf in named_arrays(model).items():
            require(
                hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating),
                f"{path} is not an array of floats, so it cannot be trained. Return only the weights, as "
                "eqx.filter(model, eqx.is_inexact_array) and nnx.state(model, nnx.Param) do.",
            )
        for path, param in named_params(model).items():
            require(
                isinstance(param.dims, tuple) and len(param.dims) == jnp.ndim(param.value),
                f"{path} has the shape {jnp.shape(param.value)}, and the names {param.dims!r}. Give a tuple "
                "with one for each dimension.",
            )
        return model

    layout.open()
    model = jax.eval_shape(make_checked_model)
    layout = for_own_model(layout, paths, model)
    check_rules(layout, model)
    check_mesh(layout, model)
    if idle := idle_axes(layout, padded_shapes(layout, model), "batch"):
        names = " and ".join(idle)
        log.warning("The mesh's %s splits neither the batch nor any weight. Check the rules.", names)
    if layout.rules or any(size > 1 for axis, size in layout.sizes.items() if axis != "data"):
        for path, param in as_params(layout, padded_shapes(layout, model)).items():
            if param.value.size >= _LARGE_WEIGHT and not any(stored_axes(layout, param)):
                log.warning(
                    "%s, of %s, is whole on every device. Add a rule that splits it.", path, param.shape
                )
    return layout


@dataclass(frozen=True)
class Blueprint:
    """All that is needed to create a State, or to know its shapes without creating it."""

    make_model: Callable[[jax.Array], Any]
    optimizer: optax.GradientTransformation
    layout: Layout
    frozen: Frozen = field(default_factory=Frozen)

    @functools.cached_property
    def abstract(self) -> State:
        """The state's shapes and dtypes, with no memory behind them."""
        self.layout.open()
        state = jax.eval_shape(self._create, np.uint32(0), {})
        check_rules(self.layout, state.model)
        check_mesh(self.layout, state.model)
        return state

    def create(self, *, seed: int, given: Mapping[str, Param]) -> State:
        """The weights in `given` are donated, and the compiler drops the random ones that they replace."""
        shardings = stored_shardings(self.layout, self.abstract)
        return jax.jit(self._create, out_shardings=shardings, donate_argnums=1)(np.uint32(seed), given)

    def _create(self, seed: jax.Array, given: Mapping[str, Param]) -> State:
        model = self.make_model(jax.random.key(seed))
        return self._around(seed, with_params(pad_vocab(self.layout, model), given))

    def _around(self, seed: jax.Array, model: Any) -> State:
        # In float32 also when the weights are narrower.
        optimizer_state = self.optimizer.init(cast(self.frozen.trainable(model), jnp.float32))
        step = jnp.zeros((), jnp.int32)
        seed = jnp.asarray(seed)
        health = Health.init()
        return State(step, seed, model, optimizer_state, health, self.optimizer, self.layout, self.frozen)
