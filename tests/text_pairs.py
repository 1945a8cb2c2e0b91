"""An encoder-decoder's logits for one pair, from any MODEL."""

import jax
import numpy as np

from meshloom.jobs.pretrained import open_model
from meshloom.jobs.weights import match
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import with_params
from meshloom.models.heads import abstract_model
from meshloom.nn.context import Context
from meshloom.nn.embedding import vocab_logits
from meshloom.nn.segments import Segments

_CTX = Context(Layout(devices=1))


@jax.jit
def _forward(model, source, inputs):
    def whole(tokens):
        return Segments(0 * tokens + 1, jax.numpy.arange(tokens.shape[1])[None])

    x = model.decode(inputs, whole(inputs), model.encode(source, whole(source), _CTX), _CTX)
    return vocab_logits(x, model.output_words, None, _CTX)[0]


def our_logits(name, source, target):
    origin = open_model(str(name))
    like = abstract_model(origin.model, origin.head)
    model = with_params(like, match(origin, like, origin.head, complete=True).read(_CTX.layout))
    return np.asarray(_forward(model, np.array([source]), np.array([[0, *target[:-1]]])))
