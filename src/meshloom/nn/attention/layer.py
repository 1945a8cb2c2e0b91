"""Multi-head attention that keeps the examples in a packed row apart."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from meshloom.mesh.layout import ATTENTION_HEADS
from meshloom.mesh.param import KV_HEADS
from meshloom.nn.attention.blocks import count_scores
from meshloom.nn.attention.kernels import KERNELS
from meshloom.nn.attention.plain import PLAIN
from meshloom.nn.attention.sequence_parallel import attend_by_heads
from meshloom.nn.attention.sliding import SlidingWindow
from meshloom.nn.attention.spec import AttentionSpec, Bias
from meshloom.nn.context import Context
from meshloom.nn.dropout import mix
from meshloom.nn.inputs import Segments
from meshloom.nn.linear import Linear
from meshloom.nn.module import Init, module, static
from meshloom.nn.norm import RmsNorm
from meshloom.nn.rotary import Rotary, rotate
from meshloom.nn.unpadding import Unpadded, in_rows, pad, unpad


@module
class KeyValues:
    """What queries attend to."""

    keys: Float[Array, "batch kv_heads seq head"]
    values: Float[Array, "batch kv_heads seq head"]
    segments: Segments


@module
class Attention:
    query: Linear
    key: Linear
    value: Linear
    out: Linear
    dropout: float = static()
    causal: bool = static()
    scaled: bool = static()
    """Whether scores are divided by the root of a head's size. T5 has that in its weights."""
    rotary: Rotary | None = static(default=None)
    window: SlidingWindow | None = static(default=None)
    soft_cap: float | None = static(default=None)
    scale: float | None = static(default=None)
    """Of the scores, in place of that root's inverse."""
    query_norm: RmsNorm | None = None
    key_norm: RmsNorm | None = None

    @classmethod
    def init(
        cls,
        init: Init,
        *,
        embed: int,
        heads: int,
        head: int,
        dropout: float,
        causal: bool,
        kv_heads: int | None = None,
        bias: bool = True,
        scaled: bool = True,
        rotary: Rotary | None = None,
        window: SlidingWindow | None = None,
    ) -> Self:
        """With `kv_heads`, each key-value head serves a group of query heads (Ainslie et al., 2023)."""
        model_dims = {"embed": embed}
        query_dims = {"heads": heads, "head": head}
        key_dims = query_dims if kv_heads is None else {KV_HEADS: kv_heads, "head": head}
        query_init = init if scaled else init.for_inputs(head)
        return cls(
            query=Linear.init(query_init / "query", model_dims, query_dims, bias=bias),
            key=Linear.init(init / "key", model_dims, key_dims, bias=bias),
            value=Linear.init(init / "value", model_dims, key_dims, bias=bias),
            out=Linear.init(init / "out", query_dims, model_dims, bias=bias),
            dropout=dropout,
            causal=causal,
            scaled=scaled,
            rotary=rotary,
            window=window,
        )

    def key_values(self, x: Float[Array, "batch seq embed"], segments: Segments, ctx: Context) -> KeyValues:
        heads_dim, _ = self.key.outputs
        keys = ctx.constrain(self.key(x, ctx), f"batch seq {heads_dim} head")
        values = ctx.constrain(self.value(x, ctx), f"batch seq {heads_dim} head")
        if self.key_norm:
            keys = self.key_norm(keys, ctx)
        keys = self._rotated(keys, segments, ctx)
        repeats = self._kv_repeats(ctx)
        if repeats > 1:
            keys = ctx.constrain(keys.repeat(repeats, axis=2), "batch seq heads head")
            values = ctx.constrain(values.repeat(repeats, axis=2), "batch seq heads head")
        return KeyValues(keys.swapaxes(1, 2), values.swapaxes(1, 2), segments)

    def no_key_values(self, rows: int, ctx: Context) -> KeyValues:
        """A cache that holds nothing yet."""
        kv_heads, head = self.key.outputs.values()
        kv_heads *= self._kv_repeats(ctx)
        vectors = jnp.zeros((rows, kv_heads, 0, head), ctx.dtype)
        ids = jnp.zeros((rows, 0), jnp.int32)
        return KeyValues(vectors, vectors, Segments(ids, ids))

    def __call__(
        self,
        x: Float[Array, "batch n embed"],
        segments: Segments,
        key_values: KeyValues,
        ctx: Context,
        bias: Bias | None = None,
    ) -> Float[Array, "batch n embed"]:
        query = ctx.constrain(self.query(x, ctx), "batch seq heads head")
        _, _, heads, head = query.shape
        if self.query_norm:
            query = self.query_norm(query, ctx)
        query = self._rotated(query, segments, ctx)
        dropout_bits = None
        if self.dropout and ctx.noise:
            dropout_bits = mix(ctx.noise.bits[:, None], jnp.arange(heads)[None, :, None])
        kind = int(self.causal) if key_values.segments is segments else 2  # Encoder, decoder or cross.
        spec = AttentionSpec(
            queries=segments,
            keys=key_values.segments,
            causal=self.causal,
            prefix_ids=segments.prefix_ids,
            scale=(self.scale or head**-0.5) if self.scaled else 1.0,
            soft_cap=self.soft_cap,
            bias=bias,
            group_size=heads // key_values.keys.shape[1],
            dropout=self.dropout,
            dropout_bits=dropout_bits,
            dropout_seed=3 * ctx.layer + kind if isinstance(ctx.layer, int) else None,
        )
        attended = self._attend_within_window(query, key_values, spec, ctx)
        return self.out(ctx.constrain(attended, "batch seq heads head"), ctx)

    def _attend_within_window(
        self, query: jax.Array, key_values: KeyValues, spec: AttentionSpec, ctx: Context
    ) -> jax.Array:
        window = self.window
        if window is None or window.size >= in_rows(spec.keys).ids.shape[1]:
            return attend(query, key_values, spec, ctx)
        return window.choose(
            ctx.layer,
            sliding=lambda: attend(query, key_values, replace(spec, window=window.size), ctx),
            full=lambda: attend(query, key_values, spec, ctx),
        )

    def _rotated(self, x: jax.Array, segments: Segments, ctx: Context) -> jax.Array:
        if self.rotary is None:
            return x

        def sinusoids_of(rotary: Rotary) -> Callable[[], jax.Array]:
            return functools.partial(rotary.sinusoids, segments.positions, x.shape[-1])

        full = sinusoids_of(self.rotary)
        if self.window and self.window.rotary:
            return rotate(
                x, self.window.choose(ctx.layer, sliding=sinusoids_of(self.window.rotary), full=full)
            )
        return rotate(x, full())

    def _kv_repeats(self, ctx: Context) -> int:
        heads, _ = self.query.outputs.values()
        kv_heads, _ = self.key.outputs.values()
        return kv_repeats(heads, kv_heads, ctx.layout.ways(ATTENTION_HEADS))


@jax.named_scope("attention")
def attend(
    query: Float[Array, "batch n heads head"], key_values: KeyValues, spec: AttentionSpec, ctx: Context
) -> Float[Array, "batch n heads head"]:
    """In the context's kernel if that takes the spec, and otherwise in plain XLA."""
    keys = key_values.keys
    values = key_values.values
    row_spec = _in_rows(spec)
    backend = KERNELS[ctx.kernel] if ctx.kernel and KERNELS[ctx.kernel].takes(row_spec) else PLAIN
    if ctx.layout.ways("seq") > 1:
        return attend_by_heads(backend, query, keys, values, spec, ctx.layout)
    end_to_end = _end_to_end(spec) if backend is PLAIN else None
    if end_to_end and count_scores(end_to_end) <= count_scores(row_spec):
        return backend(query, keys, values, end_to_end, ctx.layout)
    keys, values = (_pad_by_head(x, spec.keys) for x in (keys, values))
    return unpad(backend(pad(query, spec.queries), keys, values, row_spec, ctx.layout), spec.queries)


def _in_rows(spec: AttentionSpec) -> AttentionSpec:
    bits = jax.tree.map(lambda bits: _pad_by_head(bits, spec.queries), spec.dropout_bits)
    queries = in_rows(spec.queries)
    prefix_ids = queries.prefix_ids if isinstance(spec.queries, Unpadded) else spec.prefix_ids
    return replace(spec, queries=queries, keys=in_rows(spec.keys), prefix_ids=prefix_ids, dropout_bits=bits)


def _end_to_end(spec: AttentionSpec) -> AttentionSpec | None:
    """With a shard's tokens as one row, which takes fewer scores where there is a window or much padding."""
    sides = (spec.queries, spec.keys)
    if spec.bias is not None or not all(isinstance(side, Unpadded) for side in sides):
        return None
    queries, keys = (Segments(side.ids, side.positions) for side in sides)
    return replace(spec, queries=queries, keys=keys)


def _pad_by_head(x: jax.Array, segments: Segments) -> jax.Array:
    return pad(x.swapaxes(1, 2), segments).swapaxes(1, 2) if isinstance(segments, Unpadded) else x


def kv_repeats(heads: int, kv_heads: int, ways: int) -> int:
    """How many copies of each key-value head it takes for `ways` devices to have those of their queries."""
    needed = heads if heads % ways else math.lcm(kv_heads, ways)
    return needed // kv_heads
