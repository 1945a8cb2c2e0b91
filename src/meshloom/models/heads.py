"""A model of any family with the head for a job."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from meshloom.models.bert import Bert, BertConfig, PretrainingBert
from meshloom.models.encoder_decoder import EncoderDecoder
from meshloom.models.gpt2 import Gpt2, Gpt2Config
from meshloom.models.t5 import T5Config
from meshloom.models.transformer import TransformerConfig
from meshloom.nn.context import Context
from meshloom.nn.dropout import dropout
from meshloom.nn.linear import Linear
from meshloom.nn.module import Init, module, static
from meshloom.nn.segments import Segments

ModelConfig = BertConfig | Gpt2Config | T5Config | TransformerConfig
Kind = Literal["none", "masked-lm", "pretraining", "classify", "tag", "qa", "lm", "seq2seq"]


@dataclass(frozen=True)
class Head:
    kind: Kind
    labels: tuple[str, ...] = ()
    """For classify and tag. A single one means regression."""

    @property
    def is_named(self) -> bool:
        """`transformers` makes up LABEL_0, LABEL_1 and so on for a model whose author gave no names."""
        return self.labels != unnamed(len(self.labels))


def unnamed(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{number}" for number in range(count))


@module
class Headed:
    """GPT-2's next-token head is its table of words, so with that there is only the body."""

    body: Bert | Gpt2
    pooler: Linear | None
    classes: Linear | None
    pooled_by: Literal["tanh", "relu"] = static()
    dropout: float = static()

    @classmethod
    def init(cls, key: jax.Array, config: BertConfig | Gpt2Config, head: Head) -> Self:
        init = Init(key, config.init_std)
        embed = config.embed
        encodes = not config.causal
        distilled = config.architecture == "distilbert"
        pools = encodes and (head.kind == "classify" or (head.kind == "none" and not distilled))
        classes = 2 if head.kind == "qa" else len(head.labels)
        bias = encodes or head.kind != "classify"
        rate = config.dropout if config.head_dropout is None else config.head_dropout
        return cls(
            body=config.body(init / "body"),
            pooler=Linear.init(init / "pooler", {"hidden": embed}, {"embed": embed}) if pools else None,
            classes=Linear.init(init / "classes", {"embed": embed}, {"classes": classes}, bias=bias)
            if classes
            else None,
            pooled_by="relu" if distilled else "tanh",
            dropout={"classify": rate, "tag": config.dropout if distilled else rate}.get(head.kind, 0.0),
        )

    def __call__(
        self,
        tokens: Integer[Array, "batch seq"],
        types: Integer[Array, "batch seq"],
        segments: Segments,
        ctx: Context,
        at: Integer[Array, "batch n"] | None = None,
    ) -> Float[Array, "batch n features"]:
        """At the places `at` of each row: the logits of the classes, or without any, the body's vectors."""
        x = self.body(tokens, types, segments, ctx, at)
        if self.classes is None:
            return x
        if self.pooler is not None:
            x = ctx.constrain(self.pooler(x, ctx), "batch n embed")
            x = jnp.tanh(x) if self.pooled_by == "tanh" else jax.nn.relu(x)
        return self.classes(dropout(x, self.dropout, (ctx.at(at) / "head").noise), ctx).astype(jnp.float32)


Model = PretrainingBert | Headed | EncoderDecoder


def make_model(key: jax.Array, config: ModelConfig, head: Head) -> Model:
    if isinstance(config, T5Config | TransformerConfig):
        return replace(config.model(key), output=None) if head.kind == "none" else config.model(key)
    if head.kind in ("masked-lm", "pretraining"):
        assert isinstance(config, BertConfig)
        return PretrainingBert.init(key, config, pairs=head.kind == "pretraining")
    return Headed.init(key, config, head)


def abstract_model(config: ModelConfig, head: Head) -> Model:
    """The weights' shapes, with no memory behind them."""
    return jax.eval_shape(lambda: make_model(jax.random.key(0), config, head))
