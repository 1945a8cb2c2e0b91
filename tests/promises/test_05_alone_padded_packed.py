"""Promise 5: an example gives the same result alone, padded or packed."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import PAD, small_job

from meshloom.data.packing import one_per_row


@functools.cache
def encoder(corpus, length, training):
    job = small_job(corpus, {"data.length": length, "model.positions": length})
    ctx = replace(job.ctx, step_bits=jnp.uint32(7) if training else None)
    hidden = jax.jit(lambda model, tokens: model.encoder(tokens, ctx))
    return job, functools.partial(hidden, job.initial_state().model)


@pytest.mark.parametrize(
    ("length", "training"), [(32, False), (32, True), (131, True)], ids=["eval", "dropout", "in query blocks"]
)
def test_an_example_is_encoded_the_same_alone_padded_and_packed(corpus, monkeypatch, length, training):
    monkeypatch.setattr("meshloom.nn.attention.blocks._SCORES", 0)  # Blocks of 128, as in very long rows.
    job, hidden = encoder(corpus, length, training)
    examples = job.batches.examples
    selection, packing = job.batches.plan(0)
    sizes = examples.sizes(selection)
    packed = hidden(examples.collate(selection, packing, packing.rows).tokens)
    rows = examples.collate(selection, one_per_row(sizes), len(selection)).tokens
    padded = hidden(rows)
    for example, (row, start) in enumerate(zip(packing.row, packing.offsets[:, 0], strict=True)):
        size = sizes[example, 0]
        np.testing.assert_allclose(packed[row, start : start + size], padded[example, :size], atol=1e-5)

    example = packing.offsets[:, 0].argmax()
    assert packing.offsets[example, 0] > 0, "nothing was packed"
    alone = hidden(jax.tree.map(lambda x: x[example : example + 1, : sizes[example, 0]], rows))
    np.testing.assert_allclose(alone[0], padded[example, : sizes[example, 0]], atol=1e-5)


def test_masks_come_from_lengths_and_not_from_the_pad_id(corpus):
    job, hidden = encoder(corpus, 32, False)
    rows = jax.tree.map(lambda x: x[0], job.batches[0].arrays.tokens)
    real = rows.mask
    assert not real.all()
    with_junk = replace(rows, ids=np.where(real, rows.ids, 77))
    np.testing.assert_array_equal(hidden(with_junk)[real], hidden(rows)[real])

    # Were a [PAD] inside an example hidden, moving it could not reach the example's first token.
    rows.ids[0, 2] = PAD
    moved = replace(rows, positions=rows.positions.copy())
    moved.positions[0, 2] = 20
    assert np.abs(hidden(moved)[0, 0] - hidden(rows)[0, 0]).max() > 1e-3
