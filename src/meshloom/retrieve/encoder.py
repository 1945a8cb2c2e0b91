"""A text as one vector, for an index."""

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from meshloom.data.packing import Packing, one_per_row, pack
from meshloom.errors import InputError, require
from meshloom.mesh.compiler import jit_on
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import named_params
from meshloom.mesh.placement import check_mesh, check_rules, padded_shapes, to_host
from meshloom.models.config import Head
from meshloom.models.embedding import normalized, text_vectors
from meshloom.models.heads import BaseModel
from meshloom.nn.context import Context
from meshloom.nn.inputs import Tokens
from meshloom.pretrained.folder import ModelFolder
from meshloom.retrieve.earlier_tokenizer import earlier_tokenizer
from meshloom.retrieve.encoder_config import EncoderConfig, Role, read_encoder_config
from meshloom.retrieve.index import FORMAT
from meshloom.retrieve.inputs import TextInput, encode_texts, packed_outputs, sizes_of
from meshloom.storage.checksums import fingerprint

_TOKENS_PER_SHARD = 2048  # In a packed batch.
_TOKENS_UNPACKED = 512  # In a batch with one text to a row.
_MAX_TEXTS_PER_ROW = 32
_USUAL_WIDTH = 512  # Of a packed row, unless a text is longer.


class Encoder:
    """Making one reads only configs and the tokenizer. The weights are loaded on first use."""

    def __init__(
        self,
        name: str,
        role: Role,
        overrides: Mapping[str, Any],
        *,
        layout: Layout,
        cache: Path,
        index_format: int = FORMAT,
    ) -> None:
        """`overrides` replaces fields of the encoder config that the model's files give."""
        self.name = name
        self._layout = layout
        self._source = ModelFolder(name, cache=cache)
        config = self._source.model
        tokenizer = earlier_tokenizer(name) if index_format == 1 else None
        tokenizer = tokenizer or self._source.tokenizer
        if config.structure == "encoder-decoder" or tokenizer is None:
            raise InputError(
                f"{name} is not an encoder or a decoder with a tokenizer. "
                "Try sentence-transformers/all-MiniLM-L6-v2."
            )
        require(tokenizer.size <= (config.vocab or 0), f"{name}: its tokenizer has ids that its model lacks.")
        self._tokenizer = tokenizer
        self.text_counts = tokenizer.text_counts
        self.config = read_encoder_config(name, role, overrides, model=config)
        require(
            8 <= self.config.length <= config.max_length,
            f"--length is {self.config.length}. For {name} it must be from 8 to {config.max_length}.",
        )
        width = self.config.sentence_config.width(config.embed)
        self.width = min(self.config.dimensions or width, width)
        self.commit = self._source.commit
        self.truncated = 0
        embed = functools.partial(_embed, config=self.config, ctx=Context(layout))
        self._embed = jit_on(layout, embed, out_shardings=layout.replicated)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides a text's vector."""
        digest = hashlib.sha256()
        for param in named_params(self._model).values():
            digest.update(to_host(self._layout, param).tobytes())
        config = self._source.model
        shape = [config.architecture, config.heads, config.activation, config.norm_epsilon]
        return fingerprint(digest.hexdigest(), shape, self._tokenizer.fingerprint, self.config.stored())

    def packed(self, texts: Sequence[str]) -> np.ndarray:
        """The vectors of many texts, as fast as the mesh can. Every process gets them all."""
        inputs = self._inputs(texts)
        longest = int(sizes_of(inputs)[:, 0].max())
        width = min(max(1 << (longest - 1).bit_length(), _USUAL_WIDTH), self.config.length)
        packing = pack(sizes_of(inputs), np.array([width, _MAX_TEXTS_PER_ROW]))
        shards = self._layout.batch_shards
        rows_needed = 1 << ((packing.rows - 1) // shards).bit_length()  # On each shard, as a power of two.
        rows = shards * min(max(_TOKENS_PER_SHARD // width, 1), rows_needed)
        return self._vectors(inputs, packing, (rows, width), slots=_MAX_TEXTS_PER_ROW)

    def alone(self, texts: Sequence[str]) -> np.ndarray:
        """Unpacked, in a shape that only a text's length decides, so that no other text can alter a bit."""
        inputs = self._inputs(texts)
        vectors = np.zeros((len(texts), self.width), np.float32)
        widths = np.array([max(1 << (len(each.ids) - 1).bit_length(), 32) for each in inputs])
        for width in set(widths.tolist()):
            indices = np.flatnonzero(widths == width)
            group = [inputs[number] for number in indices]
            shape = (max(_TOKENS_UNPACKED // width, 1), width)
            vectors[indices] = self._vectors(group, one_per_row(sizes_of(group)), shape, slots=1)
        return vectors

    def _inputs(self, texts: Sequence[str]) -> list[TextInput]:
        config = self.config
        prefixed = [(config.prefix + text).strip() for text in texts]
        inputs = encode_texts(
            prefixed, self._tokenizer, config.sentence_config, prompt=config.prefix, length=config.length
        )
        self.truncated += sum(each.is_truncated for each in inputs)
        return inputs

    def _vectors(
        self, inputs: Sequence[TextInput], packing: Packing, shape: tuple[int, int], *, slots: int
    ) -> np.ndarray:
        embed = functools.partial(self._embed, self._model)
        return packed_outputs(embed, inputs, packing, self._layout, shape=shape, slots=slots)

    @functools.cached_property
    def _model(self) -> BaseModel:
        config = self._source.model
        head = Head("none", dense=self.config.sentence_config.dense_shapes(config.embed))
        abstract = replace(config.abstract(head), pooler=None)
        check_rules(self._layout, abstract)
        check_mesh(self._layout, abstract)
        return self._source.load(padded_shapes(self._layout, abstract), head.kind, self._layout)


def _embed(
    model: BaseModel, tokens: Tokens, starts: jax.Array, *, config: EncoderConfig, ctx: Context
) -> Float[Array, "batch slots width"]:
    with ctx.precision():
        vectors = text_vectors(model, tokens, starts, ctx, pooling=config.sentence_config.pooling)
    vectors = vectors[..., : config.dimensions]
    return normalized(vectors) if config.normalize else vectors
