"""A family's body with the head for a job. The fields' names are those of a checkpoint's arrays."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from meshloom.mesh.param import Param
from meshloom.models.config import DenseShape, Head
from meshloom.nn.context import Context, gather
from meshloom.nn.dropout import dropout
from meshloom.nn.embedding import aligned, vocab_logits
from meshloom.nn.inputs import Tokens
from meshloom.nn.linear import Linear
from meshloom.nn.mlp import ACTIVATIONS, Activation
from meshloom.nn.module import Init, module, static
from meshloom.nn.norm import Norm


@runtime_checkable
class Body(Protocol):
    """A model without its head."""

    @property
    def words(self) -> Param:
        """The input embeddings."""

    def __call__(self, tokens: Tokens, ctx: Context, indices: jax.Array | None = None) -> jax.Array:
        """The last hidden states, at some `indices` of each row or at all of them."""


@module
class Dense:
    """A layer that follows an embedding model's pooling."""

    linear: Linear
    activation: str = static()

    def __call__(self, x: jax.Array, ctx: Context) -> jax.Array:
        activations: dict[Any, Any] = {"identity": lambda x: x, "tanh": jnp.tanh, **ACTIVATIONS}
        return activations[self.activation](self.linear(x.astype(ctx.dtype), ctx))


@module
class BaseModel:
    """With no head. The pooler is there only because BERT's base class in `transformers` has one."""

    body: Body
    pooler: Linear | None = None
    dense: tuple[Dense, ...] = ()

    @classmethod
    def init(cls, init: Init, head: Head, body: Body, pooler: Linear | None = None) -> Self:
        def dense(number: int, shape: DenseShape) -> Dense:
            own = replace(init / f"dense{number}", std=shape.inputs**-0.5)
            linear = Linear.init(own, {"pooled": shape.inputs}, {"width": shape.outputs}, bias=shape.bias)
            return Dense(linear, shape.activation)

        return cls(body, pooler, tuple(dense(number, shape) for number, shape in enumerate(head.dense)))


@module
class Classifier:
    """Classes for a text or for each token, or an answer's start and end."""

    body: Body
    pooler: Linear | None
    classes: Linear
    dropout: float = static()
    pooler_activation: Literal["tanh"] | Activation = static(default="tanh")
    pooler_norm: Norm | None = None
    mean_pooling: bool = static(default=False)
    """Whether an index stands for the mean of its example's tokens."""

    def __call__(
        self, tokens: Tokens, ctx: Context, indices: Integer[Array, "batch n"] | None = None
    ) -> Float[Array, "batch n classes"]:
        """The logits at some `indices` of each row, or at all of them."""
        if self.mean_pooling:
            x = _example_means(self.body(tokens, ctx), tokens.segments.ids, indices)
        else:
            x = self.body(tokens, ctx, indices)
        if self.pooler is not None:
            x = ctx.constrain(self.pooler(x, ctx), "batch n embed")
            x = jnp.tanh(x) if self.pooler_activation == "tanh" else ACTIVATIONS[self.pooler_activation](x)
        if self.pooler_norm is not None:
            x = self.pooler_norm(x, ctx)
        noise = (ctx.with_dropout(tokens).gather(indices) / "head").noise
        return self.classes(dropout(x, self.dropout, noise), ctx).astype(jnp.float32)


def _example_means(
    x: Float[Array, "batch seq embed"],
    segment_ids: Integer[Array, "batch seq"],
    indices: Integer[Array, "batch n"] | None,
) -> Float[Array, "batch n embed"]:
    is_member = gather(segment_ids, indices)[:, :, None] == segment_ids[:, None, :]
    sums = jnp.einsum("bns,bse->bne", is_member.astype(x.dtype), x, preferred_element_type=jnp.float32)
    return (sums / is_member.sum(axis=-1, keepdims=True, dtype=jnp.float32)).astype(x.dtype)


@module
class MaskedLM:
    """With a pooler, it also says whether the second text of a pair follows the first."""

    encoder: Body
    transform: Linear
    transform_norm: Norm
    word_bias: Annotated[Param | None, "vocab"]
    pooler: Linear | None
    next_sentence: Linear | None
    activation: Activation = static()

    def word_logits(self, x: Float[Array, "batch n embed"], ctx: Context) -> Float[Array, "batch n vocab"]:
        x = ctx.constrain(self.transform(x, ctx), "batch n embed")
        x = self.transform_norm(ACTIVATIONS[self.activation](x), ctx)
        bias = self.word_bias and aligned(self.word_bias, ctx)
        return vocab_logits(x, aligned(self.encoder.words, ctx), bias, ctx)

    def pair_logits(self, x: Float[Array, "batch n embed"], ctx: Context) -> Float[Array, "batch n 2"]:
        """From the hidden states of [CLS]. Class 1 says that the second text does not follow the first."""
        assert self.pooler is not None
        assert self.next_sentence is not None
        pooled = jnp.tanh(ctx.constrain(self.pooler(x, ctx), "batch n embed"))
        return self.next_sentence(pooled, ctx).astype(jnp.float32)
