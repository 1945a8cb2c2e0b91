"""ALBERT (Lan et al., 2020): BERT with narrow embeddings, and one block that all its layers share."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

import jax

from meshloom.models.config import Head, Model, ModelConfig
from meshloom.models.families import bert
from meshloom.models.family import Family, WeightNames, class_names
from meshloom.models.heads import BaseModel, Classifier, MaskedLM
from meshloom.nn.linear import Linear
from meshloom.nn.mlp import Activation
from meshloom.nn.module import Init, full
from meshloom.nn.norm import LayerNorm
from meshloom.nn.stack import SharedStack
from meshloom.settings import ADJUSTABLE


@dataclass(frozen=True, kw_only=True)
class AlbertConfig(ModelConfig):
    architecture: Literal["albert"] = "albert"
    embedding_size: int = 128
    types: int = 2
    activation: Activation = "gelu_new"
    dropout: Annotated[float, ADJUSTABLE] = 0.0
    head_dropout: Annotated[float | None, ADJUSTABLE] = 0.1

    structure: ClassVar[Literal["encoder", "decoder", "encoder-decoder"]] = "encoder"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("embedding_size", "types")

    def build(self, key: jax.Array, head: Head) -> Model:
        init = Init(key, self.init_std)
        if head.kind == "masked-lm":
            return self._masked_lm(init)
        body = self.body(init / "body")
        pooler = Linear.init(init / "pooler", {"hidden": self.embed}, {"embed": self.embed})
        if head.kind == "none":
            return BaseModel.init(init, head, body, pooler)
        classes = {"classes": head.num_labels}
        return Classifier(
            body,
            pooler=pooler if head.kind == "classify" else None,
            classes=Linear.init(init / "classes", {"embed": self.embed}, classes),
            dropout=0.0 if head.kind == "qa" else self.classifier_dropout,
        )

    def body(self, init: Init) -> bert.Bert:
        width = self.embedding_size
        return bert.Bert(
            words=self.embeddings(init / "words"),
            positions=(init / "positions").normal(positions=self.positions, embed=width),
            types=(init / "types").normal(types=self.types, embed=width),
            norm=LayerNorm.init(embed=width, epsilon=self.norm_epsilon),
            projection=Linear.init(init / "projection", {"hidden": width}, {"embed": self.embed}),
            stack=SharedStack.init(
                init / "stack",
                lambda init: replace(bert.block(self, init), mlp_output_dropout=0.0),
                layers=self.layers,
            ),
            dropout=self.dropout,
            first_position=0,
        )

    def _masked_lm(self, init: Init) -> MaskedLM:
        encoder = self.body(init / "encoder")
        return MaskedLM(
            encoder=encoder,
            transform=Linear.init(init / "transform", {"hidden": self.embed}, {"embed": self.embedding_size}),
            transform_norm=LayerNorm.init(embed=self.embedding_size, epsilon=self.norm_epsilon),
            word_bias=full(0, vocab=encoder.words.sizes["vocab"]),
            pooler=None,
            next_sentence=None,
            activation=self.activation,
        )

    @property
    def word_size(self) -> int:
        return self.embedding_size

    @property
    def uses_token_types(self) -> bool:
        return self.types > 1


SIZES = {
    "tiny": AlbertConfig(layers=2, embed=128, heads=2, mlp=512),
    "base": AlbertConfig(layers=12, embed=768, heads=12, mlp=3072),
    "large": AlbertConfig(layers=24, embed=1024, heads=16, mlp=4096),
}

_LAYER = "encoder.albert_layer_groups.0.albert_layers.0"
_NAMES = WeightNames(
    prefix="albert",
    buffers=bert.BUFFERS,
    body={
        **bert.EMBEDDINGS,
        "types": "embeddings.token_type_embeddings.weight",
        "projection": "encoder.embedding_hidden_mapping_in",
        "stack.blocks.attention.query": f"{_LAYER}.attention.query",
        "stack.blocks.attention.key": f"{_LAYER}.attention.key",
        "stack.blocks.attention.value": f"{_LAYER}.attention.value",
        "stack.blocks.attention.out": f"{_LAYER}.attention.dense",
        "stack.blocks.attention_norm": f"{_LAYER}.attention.LayerNorm",
        "stack.blocks.mlp.up": f"{_LAYER}.ffn",
        "stack.blocks.mlp.down": f"{_LAYER}.ffn_output",
        "stack.blocks.mlp_norm": f"{_LAYER}.full_layer_layer_norm",
    },
    heads={
        "none": {"pooler": "albert.pooler"},
        "masked-lm": {
            "transform": "predictions.dense",
            "transform_norm": "predictions.LayerNorm",
            "word_bias": "predictions.bias",
        },
        "classify": {"pooler": "albert.pooler", "classes": "classifier"},
        "tag": {"classes": "classifier"},
        "qa": {"classes": "qa_outputs"},
    },
    tied={
        "predictions.decoder.weight": "albert.embeddings.word_embeddings.weight",
        "predictions.decoder.bias": "predictions.bias",
    },
)

ALBERT = Family(
    defaults=replace(SIZES["base"], vocab=30_000),
    sizes=SIZES,
    classes=class_names("Albert", *_NAMES.heads),
    config_keys={
        **bert.BERT.config_keys,
        "embedding_size": "embedding_size",
        "head_dropout": "classifier_dropout_prob",
    },
    fixed={
        "position_embedding_type": "absolute",
        "num_hidden_groups": 1,
        "inner_group_num": 1,
        "tie_word_embeddings": True,
    },
    write_config=lambda config: {"classifier_dropout_prob": config.classifier_dropout},
    weight_names=lambda _: _NAMES,
)
