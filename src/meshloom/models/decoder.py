"""What the decoder-only families share: the parts of their body, and their heads."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Protocol, runtime_checkable

import jax
from jaxtyping import Array, Float, Integer

from meshloom.mesh.param import Param
from meshloom.models.config import Head, Model, ModelConfig
from meshloom.models.generative import Prefill
from meshloom.models.heads import BaseModel, Body, Classifier
from meshloom.nn.block import Block
from meshloom.nn.context import Context
from meshloom.nn.embedding import vocab_logits
from meshloom.nn.inputs import Tokens
from meshloom.nn.linear import Linear
from meshloom.nn.module import Init, module, static
from meshloom.nn.norm import Norm
from meshloom.nn.stack import Stack


@runtime_checkable
class DecoderBody(Body, Protocol):
    """Generation goes through the parts one by one, with a key-value cache."""

    @property
    def stack(self) -> Stack: ...

    @property
    def norm(self) -> Norm:
        """After the last block."""

    def embed(self, ids: jax.Array, positions: jax.Array, ctx: Context) -> jax.Array:
        """The input of the first block."""


@dataclass(frozen=True, kw_only=True)
class DecoderConfig(ModelConfig):
    structure: ClassVar[Literal["encoder", "decoder", "encoder-decoder"]] = "decoder"

    @abstractmethod
    def body(self, init: Init) -> DecoderBody: ...

    @property
    def is_output_tied(self) -> bool:
        """Whether the logits come from the input embeddings, and not from an `lm_head`."""
        return True

    @property
    def logits_soft_cap(self) -> float | None:
        return None

    def build(self, key: jax.Array, head: Head) -> Model:
        init = Init(key, self.init_std)
        body = self.body(init / "body")
        if head.kind == "none":
            return BaseModel.init(init, head, body)
        if head.kind == "lm":
            lm_head = None if self.is_output_tied else self.embeddings(init / "lm_head")
            return CausalLM(body, lm_head, self.logits_soft_cap)
        outputs = {"classes": head.num_labels}
        classes = Linear.init(init / "classes", {"embed": self.embed}, outputs, bias=head.kind != "classify")
        rate = 0.0 if head.kind == "qa" else self.classifier_dropout
        return Classifier(body, pooler=None, classes=classes, dropout=rate)


@module
class CausalLM:
    body: DecoderBody
    lm_head: Annotated[Param | None, "vocab embed"]
    soft_cap: float | None = static(default=None)

    @property
    def output_embeddings(self) -> Param:
        return self.lm_head or self.body.words

    def decoder_blocks(self) -> list[Block]:
        return self.body.stack.unstacked()

    def prefill(self, prompts: Tokens, ctx: Context) -> Prefill:
        # The last token is left for the first step, in which every beam reads it.
        earlier = jax.tree.map(lambda x: x[:, :-1], prompts)
        x = self.embed(earlier.ids, earlier.positions, ctx)
        cache = []
        for number, block in enumerate(self.decoder_blocks()):
            x, key_values = block.decode(x, earlier.segments, None, ctx.in_layer(number))
            cache.append(key_values)
        return Prefill(prompts.ids[:, -1], cache, cross=[None] * len(cache))

    def embed(
        self, ids: Integer[Array, "batch n"], positions: Integer[Array, "batch n"], ctx: Context
    ) -> Float[Array, "batch n embed"]:
        return self.body.embed(ids, positions, ctx)

    def position_bias(self, queries: jax.Array, keys: jax.Array, ctx: Context) -> None:
        return None

    def logits(self, x: Float[Array, "batch n embed"], ctx: Context) -> Float[Array, "batch n vocab"]:
        return vocab_logits(self.body.norm(x, ctx), self.output_embeddings, None, ctx, self.soft_cap)
