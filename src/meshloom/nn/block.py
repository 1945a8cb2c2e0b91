"""The Transformer block that every family arranges."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from meshloom.mesh.tuning import computed_once
from meshloom.nn.attention.layer import Attention, KeyValues
from meshloom.nn.attention.spec import Bias
from meshloom.nn.context import Context, gather
from meshloom.nn.dropout import Noise, dropout
from meshloom.nn.experts.layer import Experts
from meshloom.nn.experts.statistics import RouterSums
from meshloom.nn.inputs import Segments
from meshloom.nn.mlp import Mlp
from meshloom.nn.module import module, static
from meshloom.nn.norm import Norm
from meshloom.nn.unpadding import in_rows, pad


@module
class EncoderOutput:
    """What a decoder attends to besides its own tokens. A source and its target have one segment id."""

    hidden: Float[Array, "batch source embed"]
    segments: Segments
    noise: Noise | None = None
    """For dropout on these tokens, as LoRA has before cross-attention's keys and values."""


@module
class Block:
    """Self-attention, then cross-attention if it has that, then the feed-forward, each added to its input."""

    attention: Attention
    attention_norm: Norm
    mlp: Mlp | Experts
    mlp_norm: Norm
    norm_first: bool = static()
    """Whether a norm comes at the start of its branch, as in GPT-2, or after the sum, as in BERT."""
    attention_output_dropout: float = static()
    mlp_output_dropout: float = static()
    cross: Attention | None = None
    cross_norm: Norm | None = None
    attention_output_norm: Norm | None = None
    mlp_output_norm: Norm | None = None
    """With `attention_output_norm`, a second norm at the end of each branch, as in Gemma 2."""
    skips_first_norm: bool = static(default=False)
    """Whether layer 0 attends to its input as it is, which in ModernBERT has just been through a norm."""

    def __call__(
        self,
        x: Float[Array, "batch seq embed"],
        segments: Segments,
        ctx: Context,
        indices: Integer[Array, "rows n"] | None = None,
        *,
        bias: Bias | None = None,
        encoded: EncoderOutput | None = None,
    ) -> tuple[Float[Array, "_rows n embed"], RouterSums | None]:
        """The output at some `indices` of each row, or at all of them, and what its router did."""
        normed = self._attention_input(x, ctx)
        key_values = self.attention.key_values(normed, segments, ctx)
        if indices is not None:
            padded = functools.partial(pad, segments=segments)
            x, normed, segments = gather((padded(x), padded(normed), in_rows(segments)), indices)
            ctx = ctx.map_noise(padded).gather(indices)
        attended = self.attention(normed, segments, key_values, ctx / "weights", bias)
        return self._after_attention(x, attended, segments, self.cross_key_values(encoded, ctx), ctx)

    def cross_key_values(self, encoded: EncoderOutput | None, ctx: Context) -> KeyValues | None:
        if self.cross is None or encoded is None:
            return None
        source_ctx = replace(ctx, noise=encoded.noise).in_layer(ctx.layer)
        return self.cross.key_values(encoded.hidden, encoded.segments, source_ctx)

    def decode(
        self,
        x: Float[Array, "batch n embed"],
        segments: Segments,
        cache: KeyValues | None,
        ctx: Context,
        *,
        index: Integer[Array, ""] | int = 0,
        bias: Bias | None = None,
        cross: KeyValues | None = None,
    ) -> tuple[Float[Array, "batch n embed"], KeyValues]:
        """The output for new tokens, and the cache with their keys and values at `index`, or a new one."""

        def write(old: jax.Array, new: jax.Array) -> jax.Array:
            written = jax.lax.dynamic_update_slice_in_dim(old, new, index, axis=2)
            return ctx.constrain(written, "batch heads seq head")

        normed = self._attention_input(x, ctx)
        new = self.attention.key_values(normed, segments, ctx)
        if cache is not None:
            new = replace(cache, keys=write(cache.keys, new.keys), values=write(cache.values, new.values))
        attended = self.attention(normed, segments, new, ctx, bias)
        x, _ = self._after_attention(x, attended, segments, cross, ctx)
        return x, new

    def _after_attention(
        self, x: jax.Array, attended: jax.Array, segments: Segments, cross: KeyValues | None, ctx: Context
    ) -> tuple[jax.Array, RouterSums | None]:
        attended = self._branch_output(attended, self.attention_output_norm, ctx)
        x = self._add(x, attended, self.attention_norm, self.attention_output_dropout, ctx / "attention")
        if self.cross and self.cross_norm and cross:
            normed = self._branch_input(x, self.cross_norm, ctx)
            attended = self.cross(normed, segments, cross, ctx / "cross weights")
            x = self._add(x, attended, self.cross_norm, self.attention_output_dropout, ctx / "cross")
        normed = self._branch_input(x, self.mlp_norm, ctx)
        transformed, sums = self._feed_forward(normed, segments, ctx / "hidden")
        transformed = self._branch_output(transformed, self.mlp_output_norm, ctx)
        return self._add(x, transformed, self.mlp_norm, self.mlp_output_dropout, ctx / "mlp"), sums

    def _feed_forward(
        self, x: jax.Array, segments: Segments, ctx: Context
    ) -> tuple[jax.Array, RouterSums | None]:
        if isinstance(self.mlp, Experts):
            return self.mlp(x, segments.ids > 0, ctx)
        return self.mlp(x, ctx), None

    def _attention_input(self, x: jax.Array, ctx: Context) -> jax.Array:
        normed = self._branch_input(x, self.attention_norm, ctx)
        return jnp.where(ctx.layer == 0, x, normed) if self.skips_first_norm else normed

    def _branch_output(self, branch: jax.Array, norm: Norm | None, ctx: Context) -> jax.Array:
        return norm(ctx.constrain(branch, "batch seq embed"), ctx) if norm else branch

    def _branch_input(self, x: jax.Array, norm: Norm, ctx: Context) -> jax.Array:
        return _kept(norm(x, ctx), ctx) if self.norm_first else x

    def _add(self, x: jax.Array, branch: jax.Array, norm: Norm, rate: float, ctx: Context) -> jax.Array:
        branch = dropout(ctx.constrain(branch, "batch seq embed"), rate, ctx.noise)
        x = _kept(x + branch, ctx)
        if not self.norm_first:
            x = _kept(norm(x, ctx), ctx)
        return ctx.constrain(x, "batch seq embed")


def _kept(x: jax.Array, ctx: Context) -> jax.Array:
    return computed_once(x, ctx.layout) if ctx.unroll else x
