"""The logits of any MODEL, for one example."""

import functools
from dataclasses import replace

import jax
import numpy as np

from meshloom.jobs.pretrained import open_pretrained
from meshloom.jobs.weights import find_weights
from meshloom.mesh.layout import OneDevice
from meshloom.mesh.param import with_params
from meshloom.nn.context import Context
from meshloom.nn.embedding import vocab_logits
from meshloom.nn.inputs import Tokens

CTX = Context(OneDevice())


def load_model(name):
    pretrained = open_pretrained(str(name))
    like = pretrained.model.abstract(pretrained.head)
    weights = find_weights(pretrained, pretrained.model, like, pretrained.head, complete=True)
    return with_params(like, weights.load(CTX.layout))


@jax.jit
def _of_decoder(model, tokens):
    return vocab_logits(model.body(tokens, CTX), model.output_embeddings, None, CTX, model.soft_cap)[0]


@jax.jit
def _of_pair(model, source, target):
    return vocab_logits(model(source, target, CTX), model.output_embeddings, None, CTX)[0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _of_head(kind, structure, model, tokens):
    if kind == "classify":
        return model(
            tokens, CTX, jax.numpy.array([[0 if structure == "encoder" else tokens.ids.shape[1] - 1]])
        )[0, 0]
    if kind == "masked-lm":
        return model.word_logits(model.encoder(tokens, CTX), CTX)[0]
    if kind == "seq2seq":
        target = replace(tokens, ids=jax.numpy.roll(tokens.ids, 1).at[0, 0].set(model.start_id))
        return _of_pair(model, tokens, target)
    return _of_decoder(model, tokens) if kind == "lm" else model(tokens, CTX)[0]


def head_logits(name, ids, *, model=None):
    """An encoder-decoder has the ids on both sides. A `model` stands in for the weights of that name."""
    pretrained = open_pretrained(str(name))
    model = model or load_model(name)
    return np.asarray(_of_head(pretrained.head.kind, pretrained.model.structure, model, _row(ids)))


def _row(ids):
    return Tokens.unpacked(np.array([ids]))


def decoder_logits(name, ids):
    return np.asarray(_of_decoder(load_model(name), _row(ids)))


def pair_logits(name, source, target):
    return np.asarray(_of_pair(load_model(name), _row(source), _row([0, *target[:-1]])))
