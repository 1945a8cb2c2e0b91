"""A kernel against the plain way, on this device. Only there can it say what it refuses."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from meshloom.mesh.compiler import KERNEL_DROPOUT
from meshloom.mesh.layout import OneDevice
from meshloom.nn.attention.kernels import KERNELS
from meshloom.nn.attention.plain import PLAIN
from meshloom.nn.attention.spec import AttentionSpec, Backend, Feature
from meshloom.nn.context import Kernel
from meshloom.nn.experts.grouped import grouped_product
from meshloom.nn.inputs import Segments

_TOLERANCE = 0.02  # Of the largest number. bfloat16 rounds to 0.004, and a wrong mask is off by 0.3 or more.
_DROPOUT = 0.5
_DROPOUT_TOLERANCE = 0.2  # Of a ratio of random sums. A fault halves or doubles it.
_KV_HEADS = 2
_WINDOW = 33
_SOFT_CAP = 2.0
# For two rows, the lengths of their examples and then of their padding.
_PACKED = ((5, 140, 35, 20), (200, 0, 0, 0))
_SINGLE = ((170, 30), (200, 0))
_SOURCES = ((60, 9, 67, 0), (100, 0, 0, 36))


@functools.cache
def trial(
    kernel: Kernel,
    *,
    head: int,
    group_size: int,
    dtype: str,
    causal: bool,
    features: frozenset[Feature] = frozenset(),
    cross: bool = False,
) -> str | None:
    """What goes wrong on this device, if anything does. With `cross`, the keys are those of other rows."""
    backend = KERNELS[kernel]
    for queries, keys in _rows(backend, cross=cross):
        spec = _spec(queries, keys, features, causal=causal, group_size=group_size, head=head)
        vectors = _vectors(spec, head=head, dtype=dtype)
        expected = _compiled(PLAIN, spec)(*vectors)
        try:
            difference = _difference(_compiled(backend, spec)(*vectors), expected)
            fault = _dropout_fault(backend, spec, vectors, expected[0]) if "dropout" in features else None
        except Exception as error:  # Each release and device refuses in its own way.
            return f"the {kernel} kernel does not run here ({_first_line(error)})"
        if not difference <= _TOLERANCE:
            return f"the {kernel} kernel is off by {difference:.2g} in a trial"
        if fault:
            return f"in a trial, the {kernel} kernel {fault}"
    return None


@functools.cache
def grouped_trial(dtype: str) -> str | None:
    """What keeps the experts' products from their kernel on this device, if anything does."""
    if not getattr(jax.local_devices()[0], "compute_capability", "").startswith("9."):
        return "their kernel needs a Hopper GPU, such as the H100"
    if dtype == "float32":
        return "their kernel does not compute in float32 (try --dtype bfloat16)"
    random = np.random.default_rng(0)
    sizes = jnp.array([0, 150, 3, 0, 131])  # Empty groups, groups that share a block, and rows in none.
    shapes = ((300, 256), (len(sizes), 256, 384), (300, 384))
    arrays = [jnp.asarray(random.normal(size=shape).astype(jnp.dtype(dtype))) for shape in shapes]

    def results(*, in_kernel: bool) -> list[np.ndarray]:
        @jax.jit
        def both_passes(x: jax.Array, matrices: jax.Array, dy: jax.Array) -> list[jax.Array]:
            y, vjp = jax.vjp(
                functools.partial(grouped_product, sizes=sizes, in_kernel=in_kernel), x, matrices
            )
            return [y, *vjp(dy)]

        return [np.asarray(x).astype(np.float32) for x in both_passes(*arrays)]

    expected = results(in_kernel=False)
    try:
        difference = _difference(results(in_kernel=True), expected)
    except Exception as error:  # Each release refuses in its own way.
        return f"their kernel does not run here ({_first_line(error)})"
    return None if difference <= _TOLERANCE else f"their kernel is off by {difference:.2g} in a trial"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _rows(backend: Backend, *, cross: bool) -> Iterator[tuple[Segments, Segments]]:
    """Queries and keys in each form that the back end treats in its own way."""
    packed = _segments(_PACKED)
    keys = _segments(_SOURCES) if cross else packed
    yield packed, keys
    if backend.counts_segments:
        yield replace(packed, max_segments=None), keys
    if backend.counts_segments and not cross:
        single = _segments(_SINGLE)
        yield single, single


def _segments(rows: tuple[tuple[int, ...], ...]) -> Segments:
    count = len(rows[0]) - 1
    ids = [np.repeat([*range(1, count + 1), 0], lengths) for lengths in rows]
    positions = [np.concatenate([np.arange(length) for length in lengths]) for lengths in rows]
    return Segments(jnp.array(ids), jnp.array(positions), max_segments=count)


def _following_the_first(segments: Segments) -> Segments:
    """Each row's first example becomes a prefix that the others go on from."""
    follows = segments.ids > 1
    positions = segments.positions + follows * (segments.ids == 1).sum(axis=1, keepdims=True)
    return replace(segments, positions=positions, prefix_ids=follows.astype(jnp.int32))


def _spec(
    queries: Segments,
    keys: Segments,
    features: frozenset[Feature],
    *,
    causal: bool,
    group_size: int,
    head: int,
) -> AttentionSpec:
    length = keys.ids.shape[1]
    if "shared_prefix" in features:
        queries = keys = _following_the_first(queries)

    def bias(by_distance: jax.Array, indices: jax.Array) -> jax.Array:
        return by_distance[None, :, jnp.arange(length)[None] - indices[:, None]]

    by_distance = np.random.default_rng(1).normal(size=(_KV_HEADS * group_size, 2 * length))
    return AttentionSpec(
        queries,
        keys,
        causal=causal,
        scale=head**-0.5,
        group_size=group_size,
        window=_WINDOW if "window" in features else None,
        prefix_ids=queries.prefix_ids,
        soft_cap=_SOFT_CAP if "soft_cap" in features else None,
        bias=Partial(bias, jnp.asarray(by_distance, jnp.float32)) if "bias" in features else None,
    )


def _vectors(spec: AttentionSpec, *, head: int, dtype: str) -> tuple[jax.Array, ...]:
    """Queries, keys, values, and the output's gradient."""
    random = np.random.default_rng(0)
    rows, length = spec.keys.ids.shape
    q, dout = random.normal(size=(2, *spec.queries.ids.shape, _KV_HEADS * spec.group_size, head))
    k, v = random.normal(size=(2, rows, _KV_HEADS, length, head))
    return tuple(jnp.asarray(x.astype(jnp.dtype(dtype))) for x in (q, k, v, dout))


def _compiled(backend: Backend, spec: AttentionSpec) -> Callable[..., list[np.ndarray]]:
    """It gives the output, and the gradients of the queries, keys, values and any bias."""

    def forward(q: jax.Array, k: jax.Array, v: jax.Array, bias: Any) -> jax.Array:
        out = backend(q, k, v, replace(spec, bias=bias), OneDevice())
        # What padding attends to is up to the back end.
        return jnp.where(spec.queries.ids[..., None, None] > 0, out, 0)

    @functools.partial(jax.jit, compiler_options=KERNEL_DROPOUT if spec.dropout else None)
    def both_passes(q: jax.Array, k: jax.Array, v: jax.Array, dout: jax.Array) -> list[jax.Array]:
        out, vjp = jax.vjp(forward, q, k, v, spec.bias)
        return jax.tree.leaves((out, vjp(dout)))

    return lambda *vectors: [np.asarray(x).astype(np.float32) for x in both_passes(*vectors)]


def _difference(found: list[np.ndarray], expected: list[np.ndarray]) -> float:
    """Not a number, if any of the results is not."""
    pairs = zip(found, expected, strict=True)
    return float(np.max([np.abs(ours - right).max() / np.abs(right).max() for ours, right in pairs]))


def _dropout_fault(
    backend: Backend, spec: AttentionSpec, vectors: tuple[jax.Array, ...], undropped: np.ndarray
) -> str | None:
    """The kernel's masks cannot be seen, but the output is linear in them and in the values."""
    rows, length, heads, _ = undropped.shape
    bits = jnp.zeros((rows, heads, length), jnp.uint32)
    run = _compiled(backend, replace(spec, dropout=_DROPOUT, dropout_bits=bits, dropout_seed=0))
    *inputs, dout = vectors
    first, *_ = run(*inputs, dout)
    if not abs(np.vdot(first, undropped) / np.vdot(undropped, undropped) - 1) <= _DROPOUT_TOLERANCE:
        return "does not keep the output's mean under dropout"
    second, _, _, dv, *_ = run(*inputs, dout)
    if np.array_equal(first, second):
        return "drops the same weights in every step"
    # With one mask in both passes, dout * out and dv * v have the same sum over a row's tokens.
    by_out = (np.asarray(dout).astype(np.float32) * second).reshape(rows, length, _KV_HEADS, -1).sum(axis=1)
    by_out = by_out.reshape(rows, _KV_HEADS, spec.group_size, -1).sum(axis=2)
    by_values = (np.asarray(inputs[2]).astype(np.float32) * dv).sum(axis=2)
    if not _difference([by_values], [by_out]) <= _TOLERANCE:
        return "drops other weights in the backward pass than in the forward"
    return None
