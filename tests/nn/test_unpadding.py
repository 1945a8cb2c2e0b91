"""Attention over tokens end to end, against NumPy on each example alone."""

import jax
import numpy as np
import pytest

import meshloom as ml
from meshloom.nn.attention.layer import KeyValues, attend
from meshloom.nn.attention.spec import AttentionSpec
from meshloom.nn.context import Context
from meshloom.nn.inputs import Segments
from meshloom.nn.unpadding import pad, unpad, without_padding


def half_full(lengths, *, width):
    ids = np.zeros((len(lengths), width), np.int32)
    positions = np.zeros_like(ids)
    for row, sizes in enumerate(lengths):
        ids[row, : sum(sizes)] = np.repeat(np.arange(len(sizes)) + 1, sizes)
        positions[row, : sum(sizes)] = np.concatenate([np.arange(size) for size in sizes])
    return Segments(ids, positions, max_fill=0.5)


@pytest.mark.parametrize("mesh", ["data=1", "data=2"])
def test_a_target_sees_its_own_source_in_rows_of_another_width(mesh):
    ctx = Context(ml.Layout(mesh))
    sources = half_full([[7, 4], [9, 2, 3]], width=32)
    targets = half_full([[5, 2], [2, 3, 3]], width=16)
    random = np.random.default_rng(0)
    q = random.normal(size=(2, 16, 2, 4)).astype("f4")
    k, v = random.normal(size=(2, 2, 32, 2, 4)).astype("f4")

    @jax.jit
    def cross_attention(sources, targets, q, k, v):
        sources = without_padding(sources, ctx.layout)
        targets = without_padding(targets, ctx.layout)
        key_values = KeyValues(unpad(k, sources).swapaxes(1, 2), unpad(v, sources).swapaxes(1, 2), sources)
        spec = AttentionSpec(queries=targets, keys=sources)
        return pad(attend(unpad(q, targets), key_values, spec, ctx), targets)

    found = np.asarray(cross_attention(sources, targets, q, k, v))
    for row, index in zip(*np.nonzero(targets.ids), strict=True):
        own = sources.ids[row] == targets.ids[row, index]
        weights = np.exp(np.einsum("hd,khd->kh", q[row, index], k[row, own]))
        expected = np.einsum("kh,khd->hd", weights / weights.sum(axis=0), v[row, own])
        np.testing.assert_allclose(found[row, index], expected, atol=1e-5)
