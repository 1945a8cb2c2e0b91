"""Asking a pretrained model what is behind each [MASK] in some texts."""

from collections.abc import Sequence

import jax
import numpy as np

from meshloom.mesh.layout import Layout
from meshloom.models.bert import PretrainingBert
from meshloom.nn.context import Context
from meshloom.nn.segments import Segments
from meshloom.tokenization.tokenizer import Tokenizer


def fill_masks(
    model: PretrainingBert, tokenizer: Tokenizer, texts: Sequence[str], layout: Layout, *, top: int = 3
) -> list[list[list[str]]]:
    """For each mask of each text, the likeliest tokens."""
    cls, sep, mask = map(tokenizer.special, ("cls", "sep", "mask"))
    encoded = []
    for text in texts:
        first, *others = tokenizer.encode(text.split("[MASK]"))
        encoded.append([cls, *first, *(id_ for part in others for id_ in (mask, *part)), sep])
    shape = (len(texts) + -len(texts) % layout.batch_shards, max(map(len, encoded)))
    tokens = np.zeros(shape, np.int32)
    segments = np.zeros(shape, np.int32)
    for row, ids in enumerate(encoded):
        tokens[row, : len(ids)] = ids
        segments[row, : len(ids)] = 1

    @jax.jit
    def best(model: PretrainingBert, tokens: jax.Array, segments: jax.Array) -> jax.Array:
        ctx = Context(layout)
        positions = jax.lax.broadcasted_iota(int, shape, 1)
        hidden = model.encoder(tokens, 0 * tokens, Segments(segments, positions), ctx)
        return jax.lax.top_k(model.word_logits(hidden, ctx), top)[1]

    guesses = np.asarray(best(model, tokens, segments))
    return [
        [
            [tokenizer.backend.id_to_token(id_) or "?" for id_ in guesses[row, at]]
            for at in np.flatnonzero(np.equal(ids, mask))
        ]
        for row, ids in enumerate(encoded)
    ]
