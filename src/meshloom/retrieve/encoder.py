"""A text as one vector, from a BERT."""

import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from meshloom.data.hashing import Ints
from meshloom.data.packing import Packing, one_per_row, pack, runs
from meshloom.errors import InputError, require
from meshloom.mesh.layout import Layout
from meshloom.mesh.local import local_rows, place_batch
from meshloom.mesh.param import named_params, with_params
from meshloom.mesh.placement import check_mesh, check_rules, padded_shapes, to_host
from meshloom.models.bert import Bert, BertConfig
from meshloom.models.heads import Head, Headed, abstract_model
from meshloom.nn.context import Context
from meshloom.nn.segments import Segments
from meshloom.pretrained.configs import FAMILIES
from meshloom.pretrained.family import require_tensors
from meshloom.pretrained.folder import ModelFolder
from meshloom.retrieve.encoder_config import EncoderConfig, Role, read_encoder_config
from meshloom.storage.checksums import fingerprint
from meshloom.tokenization.template import Template

_TOKENS_AT_ONCE = 4096  # On one shard of the batch.
_TOKENS_ALONE = 512
_TEXTS_IN_A_ROW = 32


class Encoder:
    """Making one reads only configs and the tokenizer."""

    def __init__(
        self, name: str, role: Role, chosen: Mapping[str, Any], *, layout: Layout, cache: Path
    ) -> None:
        """`chosen` replaces some of its habits."""
        self.name = name
        self._layout = layout
        self._source = ModelFolder(name, cache=cache)
        config = self._source.model
        tokenizer = self._source.tokenizer
        if not isinstance(config, BertConfig) or tokenizer is None:
            raise InputError(
                f"{name} is not a BERT, RoBERTa, XLM-R or DistilBERT with a tokenizer. "
                "Try sentence-transformers/all-MiniLM-L6-v2."
            )
        require(tokenizer.size <= (config.vocab or 0), f"{name}: its tokenizer has ids that its model lacks.")
        self.width = config.embed
        self._tokenizer = tokenizer
        self._template = Template(tokenizer, pair=False)
        self.habits = read_encoder_config(name, role, chosen, longest=config.max_length)
        require(
            8 <= self.habits.length <= config.max_length,
            f"--length is {self.habits.length}. For {name} it must be from 8 to {config.max_length}.",
        )
        self.truncated = 0
        embed = functools.partial(_embed, habits=self.habits, ctx=Context(layout))
        self._embed = jax.jit(embed, out_shardings=layout.replicated, static_argnames="slots")

    @functools.cached_property
    def fingerprint(self) -> str:
        """Names all that decides a text's vector."""
        digest = hashlib.sha256()
        for param in named_params(self._model).values():
            digest.update(to_host(self._layout, param).tobytes())
        config = self._source.model
        shape = [config.architecture, config.heads, config.activation, config.norm_epsilon]
        return fingerprint(digest.hexdigest(), shape, self._tokenizer.fingerprint, asdict(self.habits))

    def packed(self, texts: Sequence[str]) -> np.ndarray:
        """The vectors of many texts, as fast as the mesh can. Every process gets them all."""
        tokens = self._tokens(texts)
        width = self.habits.length
        packing = pack(_sizes(tokens), np.array([width, _TEXTS_IN_A_ROW]))
        shards = self._layout.batch_shards
        rows = shards * min(
            max(_TOKENS_AT_ONCE // width, 1), 1 << ((packing.rows - 1) // shards).bit_length()
        )
        return self._vectors(tokens, packing, (rows, width), slots=_TEXTS_IN_A_ROW)

    def alone(self, texts: Sequence[str]) -> np.ndarray:
        """A text has a row to itself, in a shape that only its length decides. No other can alter a bit."""
        tokens = self._tokens(texts)
        vectors = np.zeros((len(texts), self.width), np.float32)
        widths = np.array([max(1 << (len(ids) - 1).bit_length(), 32) for ids in tokens])
        for width in set(widths.tolist()):
            which = np.flatnonzero(widths == width)
            some = [tokens[number] for number in which]
            shape = (max(_TOKENS_ALONE // width, 1), width)
            vectors[which] = self._vectors(some, one_per_row(_sizes(some)), shape, slots=1)
        return vectors

    def _tokens(self, texts: Sequence[str]) -> list[list[int]]:
        habits = self.habits
        template = self._template
        worded = [(habits.prefix + text).strip() for text in texts]
        encoded = self._tokenizer.encode([text.lower() for text in worded] if habits.lowercase else worded)
        self.truncated += sum(len(ids) + template.overhead > habits.length for ids in encoded)
        return [template(*template.cut([ids], habits.length)).tokens for ids in encoded]

    def _vectors(
        self, tokens: Sequence[list[int]], packing: Packing, shape: tuple[int, int], *, slots: int
    ) -> np.ndarray:
        text, position = runs(_sizes(tokens)[:, 0])
        slot = packing.offsets[:, 1]
        whole = (packing.rows + -packing.rows % shape[0], shape[1])
        arrays = packing.spread(
            0, whole, text, position, tokens=np.concatenate(tokens), ids=slot[text] + 1, positions=position
        )
        pooled = [self._embed(self._model, rows, slots=slots) for rows in self._placed(arrays, shape[0])]
        return np.concatenate(jax.device_get(pooled))[packing.row, slot]

    def _placed(self, arrays: Mapping[str, np.ndarray], rows: int) -> Iterator[Any]:
        layout = self._layout
        for start in range(0, len(arrays["tokens"]), rows):
            batch = {name: x[start : start + rows] for name, x in arrays.items()}
            yield place_batch(layout, local_rows(layout, batch), axis=0)

    @functools.cached_property
    def _model(self) -> Bert:
        config = self._source.model
        abstract = abstract_model(config, Head("none"))
        check_rules(self._layout, abstract)
        check_mesh(self._layout, abstract)
        like = padded_shapes(self._layout, abstract)
        params = named_params(like)
        stored = FAMILIES[config.architecture].stored(like, "none")
        wanted = {path: (params[path], each) for path, each in stored.items() if each.in_body}
        require_tensors(self.name, self._source.shapes, [each for _, each in wanted.values()])
        model = with_params(like, self._source.read(wanted, self._layout))
        assert isinstance(model, Headed)
        assert isinstance(model.body, Bert)
        return model.body


def _sizes(tokens: Sequence[list[int]]) -> Ints:
    return np.array([(len(ids), 1) for ids in tokens])


def _embed(
    model: Bert, rows: Mapping[str, jax.Array], *, slots: int, habits: EncoderConfig, ctx: Context
) -> Float[Array, "batch slots embed"]:
    ids = rows["ids"]
    positions = rows["positions"]
    with ctx.precision():
        x = model(rows["tokens"], 0 * ids, Segments(ids, positions), ctx)

    def pooled(values: jax.Array, ids: jax.Array) -> jax.Array:
        reduce = jax.ops.segment_max if habits.pooling == "max" else jax.ops.segment_sum
        return jax.vmap(lambda row, of: reduce(row, of, slots + 1)[1:])(values, ids)

    vectors = pooled(x, jnp.where(positions == 0, ids, 0) if habits.pooling == "cls" else ids)
    if habits.pooling == "mean":
        vectors /= jnp.maximum(pooled(jnp.ones_like(x[..., :1]), ids), 1)
    if habits.normalize:
        vectors /= jnp.maximum(jnp.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return vectors
