"""BERT (Devlin et al., 2019). RoBERTa and DistilBERT share its config and its layers."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from meshloom.errors import require
from meshloom.mesh.param import Param
from meshloom.models.config import Head, Model, ModelConfig
from meshloom.models.family import Family, Json, WeightNames, class_names
from meshloom.models.heads import BaseModel, Classifier, MaskedLM
from meshloom.nn.attention.layer import Attention
from meshloom.nn.attention.neighbours import attending_to_neighbours, sinusoidal
from meshloom.nn.block import Block
from meshloom.nn.context import Context
from meshloom.nn.dropout import dropout
from meshloom.nn.embedding import embed_ids
from meshloom.nn.inputs import Tokens
from meshloom.nn.linear import Linear
from meshloom.nn.mlp import Mlp
from meshloom.nn.module import Init, full, module, static
from meshloom.nn.norm import LayerNorm
from meshloom.nn.stack import Stack


@module
class Bert:
    words: Annotated[Param, "vocab embed"]
    positions: Annotated[Param, "positions embed"]
    types: Annotated[Param | None, "types embed"]
    norm: LayerNorm
    stack: Stack
    dropout: float = static()
    first_position: int = static()
    projection: Linear | None = None
    """From ALBERT's narrow embeddings to the width of its layers."""

    def __call__(
        self, tokens: Tokens, ctx: Context, indices: Integer[Array, "batch n"] | None = None
    ) -> Float[Array, "batch n embed"]:
        ctx = ctx.with_dropout(tokens)
        x = embed_ids(self.words, tokens.ids, ctx)
        if self.types is not None:
            type_ids = jnp.zeros_like(tokens.ids) if tokens.type_ids is None else tokens.type_ids
            x += embed_ids(self.types, jnp.minimum(type_ids, len(self.types.value) - 1), ctx)
        x += embed_ids(self.positions, self.first_position + tokens.segments.positions, ctx)
        x = dropout(self.norm(x, ctx), self.dropout, (ctx / "embeddings").noise)
        if self.projection is not None:
            x = ctx.constrain(self.projection(x, ctx), "batch seq embed")
        return self.stack(x, tokens.segments, ctx, indices)


def block(config: ModelConfig, init: Init) -> Block:
    return Block(
        attention=Attention.init(
            init / "attention",
            embed=config.embed,
            heads=config.heads,
            head=config.head_size,
            dropout=config.attention_dropout,
            causal=False,
        ),
        attention_norm=LayerNorm.init(embed=config.embed, epsilon=config.norm_epsilon),
        mlp=Mlp.init(init / "mlp", embed=config.embed, mlp=config.mlp, activation=config.activation),
        mlp_norm=LayerNorm.init(embed=config.embed, epsilon=config.norm_epsilon),
        norm_first=False,
        attention_output_dropout=config.dropout,
        mlp_output_dropout=config.dropout,
    )


@dataclass(frozen=True, kw_only=True)
class BertConfig(ModelConfig):
    architecture: Literal["bert", "roberta", "xlm-roberta", "distilbert"] = "bert"
    types: int = 2
    """DistilBERT has none, whatever this says."""
    init: Literal["random", "neighbours"] = "random"

    structure: ClassVar[Literal["encoder", "decoder", "encoder-decoder"]] = "encoder"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("types")
        require(
            not self._is_distilbert or self.norm_epsilon == 1e-12,
            "An export of DistilBERT could not keep model.norm_epsilon. Leave it unset.",
        )

    @property
    def max_length(self) -> int:
        return self.positions - self._first_position

    @property
    def uses_token_types(self) -> bool:
        return self.architecture == "bert" and self.types > 1

    def build(self, key: jax.Array, head: Head) -> Model:
        init = Init(key, self.init_std)
        if head.kind in ("masked-lm", "pretraining"):
            return self._masked_lm(init, next_sentence=head.kind == "pretraining")
        body = self.body(init / "body")
        if head.kind == "none":
            return BaseModel.init(
                init, head, body, pooler=None if self._is_distilbert else self._dense(init / "pooler")
            )
        return Classifier(
            body,
            pooler=self._dense(init / "pooler") if head.kind == "classify" else None,
            classes=self._classes(init / "classes", head.num_labels),
            dropout=self._classifier_dropout(head),
            pooler_activation="relu" if self._is_distilbert else "tanh",
        )

    def body(self, init: Init) -> Bert:
        positions = (init / "positions").normal(positions=self.positions, embed=self.embed)
        stack = Stack.init(init / "stack", self.block, layers=self.layers)
        if self.init == "neighbours":
            positions = sinusoidal(positions, amplitude=2 * init.std)
            attention = attending_to_neighbours(stack.blocks.attention, positions)
            stack = Stack(replace(stack.blocks, attention=attention))
        return Bert(
            words=self.embeddings(init / "words"),
            positions=positions,
            types=None
            if self._is_distilbert
            else (init / "types").normal(types=self.types, embed=self.embed),
            norm=self.norm(),
            stack=stack,
            dropout=self.dropout,
            first_position=self._first_position,
        )

    def block(self, init: Init) -> Block:
        shared = block(self, init)
        return replace(shared, attention_output_dropout=0.0) if self._is_distilbert else shared

    def norm(self) -> LayerNorm:
        return LayerNorm.init(embed=self.embed, epsilon=self.norm_epsilon)

    def _masked_lm(self, init: Init, *, next_sentence: bool) -> MaskedLM:
        encoder = self.body(init / "encoder")
        return MaskedLM(
            encoder=encoder,
            transform=self._dense(init / "transform"),
            transform_norm=self.norm(),
            word_bias=full(0, vocab=encoder.words.sizes["vocab"]),
            pooler=self._dense(init / "pooler") if next_sentence else None,
            next_sentence=self._classes(init / "next_sentence", 2) if next_sentence else None,
            activation="gelu" if self._is_roberta else self.activation,
        )

    def _dense(self, init: Init) -> Linear:
        return Linear.init(init, {"hidden": self.embed}, {"embed": self.embed})

    def _classes(self, init: Init, count: int) -> Linear:
        return Linear.init(init, {"embed": self.embed}, {"classes": count})

    def _classifier_dropout(self, head: Head) -> float:
        if head.kind == "qa":
            return 0.0
        if head.kind == "tag" and self._is_distilbert:
            return self.dropout
        return self.classifier_dropout

    @property
    def _first_position(self) -> int:
        """RoBERTa counts positions from one past its padding's id."""
        return 2 if self._is_roberta else 0

    @property
    def _is_roberta(self) -> bool:
        return self.architecture.endswith("roberta")

    @property
    def _is_distilbert(self) -> bool:
        return self.architecture == "distilbert"


SIZES = {
    "tiny": BertConfig(layers=2, embed=128, heads=2, mlp=512),
    "small": BertConfig(layers=4, embed=512, heads=8, mlp=2048),
    "medium": BertConfig(layers=8, embed=512, heads=8, mlp=2048),
    "base": BertConfig(layers=12, embed=768, heads=12, mlp=3072),
    "large": BertConfig(layers=24, embed=1024, heads=16, mlp=4096),
}

EMBEDDINGS = {
    "words": "embeddings.word_embeddings.weight",
    "positions": "embeddings.position_embeddings.weight",
    "norm": "embeddings.LayerNorm",
}
BUFFERS = (".position_ids", ".token_type_ids")
_MASKED_WORDS = {
    "transform": "cls.predictions.transform.dense",
    "transform_norm": "cls.predictions.transform.LayerNorm",
    "word_bias": "cls.predictions.bias",
}


NAMES = WeightNames(
    prefix="bert",
    buffers=BUFFERS,
    body={
        **EMBEDDINGS,
        "types": "embeddings.token_type_embeddings.weight",
        "stack.blocks.attention.query": "encoder.layer.{}.attention.self.query",
        "stack.blocks.attention.key": "encoder.layer.{}.attention.self.key",
        "stack.blocks.attention.value": "encoder.layer.{}.attention.self.value",
        "stack.blocks.attention.out": "encoder.layer.{}.attention.output.dense",
        "stack.blocks.attention_norm": "encoder.layer.{}.attention.output.LayerNorm",
        "stack.blocks.mlp.up": "encoder.layer.{}.intermediate.dense",
        "stack.blocks.mlp.down": "encoder.layer.{}.output.dense",
        "stack.blocks.mlp_norm": "encoder.layer.{}.output.LayerNorm",
    },
    heads={
        "none": {"pooler": "bert.pooler.dense"},
        "masked-lm": _MASKED_WORDS,
        "pretraining": {
            **_MASKED_WORDS,
            "pooler": "bert.pooler.dense",
            "next_sentence": "cls.seq_relationship",
        },
        "classify": {"pooler": "bert.pooler.dense", "classes": "classifier"},
        "tag": {"classes": "classifier"},
        "qa": {"classes": "qa_outputs"},
    },
    tied={
        "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    },
)


def _write_head_dropout(config: BertConfig) -> Json:
    return {"classifier_dropout": config.dropout} if config.head_dropout is None else {}


BERT = Family(
    defaults=replace(SIZES["base"], vocab=30_522, attention_dropout=0.1),
    sizes=SIZES,
    classes=class_names("Bert", *NAMES.heads),
    config_keys={
        "layers": "num_hidden_layers",
        "embed": "hidden_size",
        "heads": "num_attention_heads",
        "mlp": "intermediate_size",
        "vocab": "vocab_size",
        "positions": "max_position_embeddings",
        "types": "type_vocab_size",
        "activation": "hidden_act",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
        "head_dropout": "classifier_dropout",
        "norm_epsilon": "layer_norm_eps",
        "init_std": "initializer_range",
    },
    fixed={
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
        "tie_word_embeddings": True,
    },
    write_config=_write_head_dropout,
    weight_names=lambda _: NAMES,
)
