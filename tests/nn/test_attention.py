"""Every back end of attention, on every kind of spec that it takes, against NumPy."""

from dataclasses import replace
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cudnn_stand_in import stand_in_for_cudnn  # noqa: F401
from jax.tree_util import Partial

from meshloom.mesh.layout import OneDevice
from meshloom.nn.attention.blocks import count_scores
from meshloom.nn.attention.kernels import cudnn_backend, splash_backend
from meshloom.nn.attention.plain import PLAIN
from meshloom.nn.attention.spec import AttentionSpec, Feature
from meshloom.nn.dropout import keep_mask
from meshloom.nn.inputs import Segments

HEADS = 4
# NumPy stands in for cuDNN's kernel, and Pallas's interpreter for a TPU.
pytestmark = pytest.mark.usefixtures("stand_in_for_cudnn")
BACKENDS = {"plain": PLAIN, "cudnn": cudnn_backend(), "splash": splash_backend(interpret=True)}
EVERYTHING = {"window": 150, "soft_cap": 2.0, "group_size": 2, "dropout": 0.2, "bias": True, "prefix": True}
SPECS = {
    "segments": (40, {}),
    "causal": (300, {"causal": True}),
    "grouped in a window": (200, {"causal": True, "window": 17, "group_size": 2}),
    "window on both sides": (200, {"window": 17}),
    "capped with one key-value head": (70, {"causal": True, "soft_cap": 1.5, "group_size": 4}),
    "shared prefix": (70, {"causal": True, "prefix": True}),
    "bias and scale": (70, {"bias": True, "scale": 0.5}),
    "bias in rows of any form": (70, {"causal": True, "bias": True, "window": 17, "max_segments": None}),
    "some queries": (70, {"causal": True, "every": 3}),
    "only the keys in a window": (701, EVERYTHING | {"window": 70, "prefix": False}),
    "only the earlier keys in a window": (701, {"window": 70, "causal": True}),
    "everything in blocks": (701, EVERYTHING),
    "everything in bands": (1201, EVERYTHING | {"causal": True}),
}


def packed(length, *, prefix=False, max_segments=3):
    """Two rows: three examples and then padding, and one example. The first may be the others' prefix."""
    sizes = np.diff([0, 3, length // 2, length - 5, length])
    ids = np.stack([np.repeat([1, 2, 3, 0], sizes), np.ones(length, int)])
    positions = np.stack([np.concatenate([np.arange(size) for size in sizes]), np.arange(length)])
    return Segments(
        jnp.asarray(ids), jnp.asarray(positions + 3 * (prefix & (ids > 1))), max_segments=max_segments
    )


def make_spec(length, *, prefix=False, bias=False, every=1, max_segments=3, **options):
    keys = packed(length, prefix=prefix, max_segments=max_segments)
    queries = jax.tree.map(lambda x: x[:, ::every], keys)
    random = np.random.default_rng(1)
    if prefix:
        options["prefix_ids"] = (queries.ids > 1).astype(int)
    if bias:
        by_distance = jnp.asarray(random.normal(size=(1, HEADS, 2 * length)))
        options["bias"] = Partial(lambda table, indices: table[:, :, distances(indices, length)], by_distance)
    if "dropout" in options:
        options["dropout_bits"] = jnp.asarray(random.integers(2**32, size=(2, HEADS, length), dtype="u4"))
    return AttentionSpec(queries, keys, **options)


def distances(queries, length):
    return length + np.arange(length)[None] - queries[:, None]


def visible(spec):
    """Written from the spec's documentation, a query at a time."""
    query_ids, query_positions = map(np.asarray, (spec.queries.ids, spec.queries.positions))
    key_ids, key_positions = map(np.asarray, (spec.keys.ids, spec.keys.positions))
    prefix_ids = 0 * query_ids if spec.prefix_ids is None else np.asarray(spec.prefix_ids)
    seen = np.zeros((*query_ids.shape, key_ids.shape[1]), bool)
    for row, n in np.ndindex(query_ids.shape):
        segments = [query_ids[row, n]]
        if prefix_ids[row, n]:
            segments.append(prefix_ids[row, n])
        position = query_positions[row, n]
        reach = spec.window or np.inf
        last = position if spec.causal else position + reach - 1
        in_range = (position - reach < key_positions[row]) & (key_positions[row] <= last)
        seen[row, n] = np.isin(key_ids[row], segments) & in_range
    return seen[:, None]


def in_numpy(q, k, v, dout, spec):
    """The output, and the gradients of q, k, v and any bias, in float64."""
    q, dout = q.swapaxes(1, 2), dout.swapaxes(1, 2)
    k, v = (x.repeat(spec.group_size, axis=1) for x in (k, v))
    q = q * spec.scale
    scores = q @ k.mT
    slope = 1
    if spec.soft_cap:
        slope = np.cosh(scores / spec.soft_cap) ** -2
        scores = spec.soft_cap * np.tanh(scores / spec.soft_cap)
    if spec.bias:
        distance = distances(np.arange(q.shape[2]), k.shape[2])
        scores += np.asarray(spec.bias.args[0])[:, :, distance]
    weights = np.exp(scores) * visible(spec)
    weights /= weights.sum(axis=-1, keepdims=True)
    kept = 1
    if spec.dropout:
        kept = np.asarray(
            keep_mask(spec.dropout_bits[..., None], spec.keys.positions[:, None, None], spec.dropout)
        )
        kept = kept / (1 - spec.dropout)

    def summed_over_groups(x):
        return x.reshape(len(x), -1, spec.group_size, *x.shape[2:]).sum(axis=2)

    dweights = (dout @ v.mT) * kept
    dscores = weights * (dweights - (weights * dweights).sum(axis=-1, keepdims=True))
    results = [
        ((weights * kept) @ v).swapaxes(1, 2),
        ((dscores * slope) @ k).swapaxes(1, 2) * spec.scale,
        summed_over_groups((dscores * slope).mT @ q),
        summed_over_groups((weights * kept).mT @ dout),
    ]
    if spec.bias:
        by_head = dscores.sum(axis=0).reshape(HEADS, -1)
        results.append(np.array([[np.bincount(distance.ravel(), x, 2 * k.shape[2]) for x in by_head]]))
    return results


def cases():
    for name, (_, options) in SPECS.items():
        spec = make_spec(20, **options)
        yield from ((backend, name) for backend in BACKENDS if BACKENDS[backend].takes(spec))


@pytest.mark.parametrize(("backend", "name"), list(cases()))
def test_values_and_gradients_are_numpys(backend, name):
    length, options = SPECS[name]
    spec = make_spec(length, **options)
    head = 8 if backend == "plain" else 64
    random = np.random.default_rng(0)
    q, dout = random.normal(size=(2, *spec.queries.ids.shape, HEADS, head))
    k, v = random.normal(size=(2, 2, HEADS // spec.group_size, length, head))
    q /= head**0.5
    is_real = np.asarray(spec.queries.ids > 0)[..., None, None]  # What padding gets is up to the back end.
    dout *= is_real

    @jax.jit
    def ours(q, k, v, dout, spec):
        def attend(q, k, v, bias):
            return BACKENDS[backend](q, k, v, replace(spec, bias=bias), OneDevice())

        out, vjp = jax.vjp(attend, q, k, v, spec.bias)
        return jax.tree.leaves((out, vjp(dout)))

    with jax.numpy_rank_promotion("allow"):
        out, *grads = ours(q, k, v, dout, spec)
    expected_out, *expected = in_numpy(q, k, v, dout, spec)
    for found, wanted in zip([out * is_real, *grads], [expected_out * is_real, *expected], strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_feature_that_a_back_end_claims_is_tried(backend):
    tried = [make_spec(20, **SPECS[name][1]).features for each, name in cases() if each == backend]
    assert set().union(*tried) == BACKENDS[backend].features
    assert PLAIN.features == set(get_args(Feature))


@pytest.mark.parametrize("causal", [False, True])
def test_the_work_in_a_window_grows_only_with_the_length(causal):
    def scores(length):
        return count_scores(make_spec(length, window=64, causal=causal))

    assert scores(8192) == 8 * scores(1024) < 2 * 8192 * 256


def test_what_the_backward_pass_keeps_grows_only_with_the_length():
    def kept(length):
        x = jnp.zeros((2, length, 2, 8))
        spec = make_spec(length, causal=True)

        def attend(q, k):
            return PLAIN.attend(q, k, k, spec, OneDevice())

        leaves = jax.eval_shape(lambda: jax.tree.leaves(jax.vjp(attend, x, x.swapaxes(1, 2))[1]))
        return sum(leaf.size for leaf in leaves)

    assert kept(4096) <= 16 * kept(256)
