"""A cross-encoder that scores the passages which a search has found for a question."""

import functools
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from meshloom.data.packing import pack
from meshloom.errors import RunError, require
from meshloom.mesh.compiler import jit_on
from meshloom.mesh.layout import OneDevice
from meshloom.models.heads import Classifier
from meshloom.nn.context import Context
from meshloom.nn.inputs import Tokens
from meshloom.pretrained.folder import ModelFolder
from meshloom.pretrained.sentence.cross_encoder import read_cross_encoder, require_one_score
from meshloom.retrieve.inputs import encode_pairs, packed_outputs, sizes_of
from meshloom.storage.checksums import fingerprint

_TOKENS_AT_ONCE = 1024
_MAX_PAIRS_PER_ROW = 32


class Reranker:
    """Each question's pairs are packed by themselves, on one device, so nothing else can alter a score."""

    def __init__(self, name: str, *, cache: Path) -> None:
        self.name = name
        self._source = source = ModelFolder(name, cache=cache)
        require_one_score(source)
        self._length = read_cross_encoder(source).length
        require(source.tokenizer, f"{name} has no tokenizer. Copy the model again.")
        assert source.tokenizer is not None
        self._tokenizer = source.tokenizer
        self._layout = OneDevice()
        self._logits = jit_on(self._layout, functools.partial(_logits, ctx=Context(self._layout)))

    @functools.cached_property
    def fingerprint(self) -> str:
        return fingerprint(self._source.weights.checksum, self._tokenizer.fingerprint, self._length)

    def __call__(self, question: str, passages: Sequence[str]) -> np.ndarray:
        """The logit of each."""
        pairs = [(question, passage) for passage in passages]
        inputs = encode_pairs(pairs, self._tokenizer, self._source.model, length=self._length)
        sizes = sizes_of(inputs)
        width = max(1 << int(sizes[:, 0].max() - 1).bit_length(), 256)
        logits = packed_outputs(
            functools.partial(self._logits, self._model),
            inputs,
            pack(sizes, np.array([width, _MAX_PAIRS_PER_ROW])),
            self._layout,
            shape=(max(_TOKENS_AT_ONCE // width, 1), width),
            slots=_MAX_PAIRS_PER_ROW,
        )
        if not np.isfinite(logits).all():
            raise RunError(f"{self.name} gives scores that are not finite. Check its weights.")
        return logits

    @functools.cached_property
    def _model(self) -> Classifier:
        source = self._source
        return source.load(source.model.abstract(source.head), source.head.kind, self._layout)


def _logits(model: Classifier, tokens: Tokens, indices: jax.Array, *, ctx: Context) -> jax.Array:
    with ctx.precision():
        return model(tokens, ctx, indices)[..., 0]
