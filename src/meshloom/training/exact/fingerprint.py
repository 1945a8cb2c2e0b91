"""Hashes of a state, which no layout changes. They are part of the run format.

Each number is hashed with its place, and the hashes are added as integers, so the order cannot matter. They
find faults, and are no defence against someone who forges a state.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from meshloom.mesh.param import Param
from meshloom.mesh.placement import as_params
from meshloom.nn.dropout import mix
from meshloom.training.state import State

Fingerprints = Mapping[str, str]
"""Of each array that training changes, by its path in a checkpoint."""


def hashes_of(state: State) -> dict[str, jax.Array]:
    """On the devices, for `as_text`."""
    model = state.frozen.changing(state.model) if state.frozen.layers else state.model
    return {path: _hash(x) for path, x in as_params(state.layout, replace(state, model=model)).items()}


def as_text(hashes: Mapping[str, jax.Array]) -> Fingerprints:
    return {path: "{:08x}{:08x}".format(*each.tolist()) for path, each in jax.device_get(hashes).items()}


def combined(fingerprints: Fingerprints) -> str:
    lines = "".join(f"{path} {each}\n" for path, each in sorted(fingerprints.items()))
    return hashlib.sha256(lines.encode()).hexdigest()[:16]


@jax.jit
def _hash(param: Param) -> jax.Array:
    x = param.value
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    bits = x if x.dtype == bool else jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    place = jnp.zeros(x.shape, jnp.uint32)
    is_real = jnp.ones(x.shape, bool)
    for axis, size in enumerate(param.shape if param.padding else x.shape):
        index = jax.lax.broadcasted_iota(np.uint32, x.shape, axis)
        place = mix(place, index)
        is_real &= index < size
    first = mix(place, bits)
    return jnp.stack([jnp.where(is_real, each, 0).sum() for each in (first, mix(first, place))])
