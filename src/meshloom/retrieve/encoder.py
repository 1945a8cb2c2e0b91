"""A text as one vector, from a BERT."""

import functools
import hashlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from meshloom.data.hashing import Ints
from meshloom.data.packing import Packing, one_per_row, pack, ragged_indices
from meshloom.errors import InputError, require
from meshloom.mesh.cpu_memory import keeping_freed_memory
from meshloom.mesh.layout import Layout
from meshloom.mesh.local import local_rows, place_batch
from meshloom.mesh.param import named_params, with_params
from meshloom.mesh.placement import check_mesh, check_rules, padded_shapes, to_host
from meshloom.models.config import Head
from meshloom.models.heads import Body
from meshloom.nn.context import Context
from meshloom.nn.inputs import Tokens
from meshloom.pretrained.folder import ModelFolder
from meshloom.pretrained.tensor_map import require_tensors, tensor_map
from meshloom.retrieve.earlier_tokenizer import earlier_tokenizer
from meshloom.retrieve.encoder_config import EncoderConfig, Role, read_encoder_config
from meshloom.retrieve.index import FORMAT
from meshloom.storage.checksums import fingerprint
from meshloom.tokenization.template import Template

_TOKENS_PER_SHARD = 2048  # In a packed batch.
_TOKENS_UNPACKED = 512  # In a batch with one text to a row.
_MAX_TEXTS_PER_ROW = 32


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
        if config.structure != "encoder" or tokenizer is None:
            raise InputError(
                f"{name} is not an encoder such as BERT with a tokenizer. "
                "Try sentence-transformers/all-MiniLM-L6-v2."
            )
        require(tokenizer.size <= (config.vocab or 0), f"{name}: its tokenizer has ids that its model lacks.")
        self._tokenizer = tokenizer
        self.text_counts = tokenizer.text_counts
        self._template = Template(tokenizer, pair=False)
        self.config = read_encoder_config(name, role, overrides, max_length=config.max_length)
        require(
            8 <= self.config.length <= config.max_length,
            f"--length is {self.config.length}. For {name} it must be from 8 to {config.max_length}.",
        )
        self.width = min(self.config.dimensions or config.embed, config.embed)
        self.commit = self._source.commit
        self.truncated = 0
        embed = functools.partial(_embed, config=self.config, ctx=Context(layout))
        self._embed = jax.jit(embed, out_shardings=layout.replicated, static_argnames="slots")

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
        tokens = self._tokens(texts)
        width = self.config.length
        packing = pack(_sizes(tokens), np.array([width, _MAX_TEXTS_PER_ROW]))
        shards = self._layout.batch_shards
        rows_needed = 1 << ((packing.rows - 1) // shards).bit_length()  # On each shard, as a power of two.
        rows = shards * min(max(_TOKENS_PER_SHARD // width, 1), rows_needed)
        return self._vectors(tokens, packing, (rows, width), slots=_MAX_TEXTS_PER_ROW)

    def alone(self, texts: Sequence[str]) -> np.ndarray:
        """Unpacked, in a shape that only a text's length decides, so that no other text can alter a bit."""
        tokens = self._tokens(texts)
        vectors = np.zeros((len(texts), self.width), np.float32)
        widths = np.array([max(1 << (len(ids) - 1).bit_length(), 32) for ids in tokens])
        for width in set(widths.tolist()):
            indices = np.flatnonzero(widths == width)
            group = [tokens[number] for number in indices]
            shape = (max(_TOKENS_UNPACKED // width, 1), width)
            vectors[indices] = self._vectors(group, one_per_row(_sizes(group)), shape, slots=1)
        return vectors

    def _tokens(self, texts: Sequence[str]) -> list[list[int]]:
        config = self.config
        template = self._template
        prefixed = [(config.prefix + text).strip() for text in texts]
        if config.lowercase:
            prefixed = [text.lower() for text in prefixed]
        encoded = self._tokenizer.encode(prefixed)
        self.truncated += sum(len(ids) + template.overhead > config.length for ids in encoded)
        return [template(*template.truncate([ids], config.length)).ids for ids in encoded]

    @keeping_freed_memory()
    def _vectors(
        self, tokens: Sequence[list[int]], packing: Packing, shape: tuple[int, int], *, slots: int
    ) -> np.ndarray:
        text, position = ragged_indices(_sizes(tokens)[:, 0])
        slot = packing.offsets[:, 1]
        rows, width = shape
        padded_rows = packing.rows + -packing.rows % rows
        token_slots = packing.slots(0, (padded_rows, width), text, position)
        packed = Tokens(
            token_slots.fill(np.concatenate(tokens)),
            token_slots.fill(slot[text] + 1),
            token_slots.fill(position),
        )
        pooled = [self._embed(self._model, batch, slots=slots) for batch in self._batches(packed, rows)]
        return np.concatenate(jax.device_get(pooled))[packing.row, slot]

    def _batches(self, tokens: Tokens, rows: int) -> Iterator[Tokens]:
        for start in range(0, len(tokens.ids), rows):
            batch = jax.tree.map(operator.itemgetter(slice(start, start + rows)), tokens)
            yield place_batch(self._layout, local_rows(self._layout, batch), axis=0)

    @functools.cached_property
    def _model(self) -> Body:
        config = self._source.model
        abstract = config.abstract(Head("none"))
        check_rules(self._layout, abstract)
        check_mesh(self._layout, abstract)
        like = padded_shapes(self._layout, abstract)
        params = named_params(like)
        stored = tensor_map(config, like, "none")
        wanted = {path: (params[path], each) for path, each in stored.items() if each.in_body}
        require_tensors(self.name, self._source.shapes, [each for _, each in wanted.values()])
        model = with_params(like, self._source.read(wanted, self._layout))
        return model.body


def _sizes(tokens: Sequence[list[int]]) -> Ints:
    return np.array([(len(ids), 1) for ids in tokens])


def _embed(
    model: Body, tokens: Tokens, *, slots: int, config: EncoderConfig, ctx: Context
) -> Float[Array, "batch slots embed"]:
    ids = tokens.segment_ids
    with ctx.precision():
        x = model(tokens, ctx)

    def pooled(values: jax.Array, ids: jax.Array) -> jax.Array:
        reduce = jax.ops.segment_max if config.pooling == "max" else jax.ops.segment_sum
        return jax.vmap(lambda row, row_ids: reduce(row, row_ids, slots + 1)[1:])(values, ids)

    if config.pooling == "cls":
        ids = jnp.where(tokens.positions == 0, ids, 0)
    vectors = pooled(x[..., : config.dimensions], ids)
    if config.pooling == "mean":
        vectors /= jnp.maximum(pooled(jnp.ones_like(x[..., :1]), ids), 1)
    if config.normalize:
        vectors /= jnp.maximum(jnp.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return vectors
