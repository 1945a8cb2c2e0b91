"""BART (Lewis et al., 2020): the original Transformer with learned positions, which also classifies."""

from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from meshloom.errors import require
from meshloom.mesh.param import Param
from meshloom.models.config import SHAPE, Head, Model
from meshloom.models.encoder_decoder import (
    EncoderDecoder,
    EncoderDecoderConfig,
    EncoderOrDecoder,
    LearnedPositions,
)
from meshloom.models.family import Family, Json, WeightNames, class_names
from meshloom.models.heads import Classifier
from meshloom.nn.context import Context, gather
from meshloom.nn.inputs import Tokens
from meshloom.nn.linear import Linear
from meshloom.nn.mlp import Activation, Mlp
from meshloom.nn.module import Init, module
from meshloom.settings import ADJUSTABLE

_FIRST_POSITION = 2


@module
class BartBody:
    """For a classifier: the encoder reads a text, and the decoder reads it again, one token late."""

    model: EncoderDecoder

    def __call__(
        self, tokens: Tokens, ctx: Context, indices: Integer[Array, "batch n"] | None = None
    ) -> Float[Array, "batch n embed"]:
        shifted = jnp.where(tokens.positions == 0, self.model.start_id, jnp.roll(tokens.ids, 1, axis=1))
        return gather(self.model(tokens, replace(tokens, ids=shifted), ctx), indices)

    @property
    def words(self) -> Param:
        return self.model.words


@dataclass(frozen=True, kw_only=True)
class BartConfig(EncoderDecoderConfig):
    architecture: Literal["bart"] = "bart"
    start_id: int = 2
    """The id that the decoder reads first."""
    scale_embeddings: bool = False
    positions: int = 1024
    activation: Activation = "gelu"
    mlp_dropout: Annotated[float, ADJUSTABLE] = 0.0
    head_dropout: Annotated[float | None, ADJUSTABLE] = 0.0
    norm_epsilon: float = 1e-5
    init_std: float = 0.02

    sized: ClassVar[tuple[str, ...]] = (*SHAPE, "positions")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.tie_output and self.norm_epsilon == 1e-5,
            "An export of BART could not keep model.tie_output or model.norm_epsilon. Leave them unset.",
        )
        require(
            0 <= self.start_id < (self.vocab or self.start_id + 1),
            f"model.start_id (decoder_start_token_id) is {self.start_id}. It must be in the vocabulary.",
        )

    def build(self, key: jax.Array, head: Head) -> Model:
        init = Init(key, self.init_std)
        model = EncoderDecoder(
            words=self.embeddings(init / "words"),
            target_words=None,
            output=None,
            encoder=self._half(init / "encoder", is_decoder=False),
            decoder=self._half(init / "decoder", is_decoder=True),
            output_scale=1.0,
            start_id=self.start_id,
        )
        if head.kind != "classify":
            return model
        return Classifier(
            BartBody(model),
            pooler=Linear.init(init / "pooler", {"hidden": self.embed}, {"embed": self.embed}),
            classes=Linear.init(init / "classes", {"embed": self.embed}, {"classes": head.num_labels}),
            dropout=self.classifier_dropout,
        )

    def _half(self, init: Init, *, is_decoder: bool) -> EncoderOrDecoder:
        return EncoderOrDecoder(
            positions=LearnedPositions(
                (init / "positions").normal(positions=_FIRST_POSITION + self.positions, embed=self.embed),
                norm=self.norm(),
                first_position=_FIRST_POSITION,
                word_scale=self.embed**0.5 if self.scale_embeddings else 1.0,
            ),
            bias=None,
            stack=self.stack(init, is_decoder=is_decoder, norm_first=False),
            norm=None,
            embedding_dropout=self.dropout,
            output_dropout=0.0,
        )

    def feed_forward(self, init: Init) -> Mlp:
        return Mlp.init(
            init, embed=self.embed, mlp=self.mlp, activation=self.activation, dropout=self.mlp_dropout
        )

    @property
    def decoder_start_id(self) -> int:
        return self.start_id

    @property
    def texts_start_with_bos(self) -> bool:
        return True


SIZES = {
    "tiny": BartConfig(layers=2, embed=128, heads=2, mlp=512),
    "base": BartConfig(layers=6, embed=768, heads=12, mlp=3072),
    "large": BartConfig(layers=12, embed=1024, heads=16, mlp=4096),
}

# What the decoder shares with the encoder here, and `transformers` would let differ.
_SAME_AS_ENCODER = {
    "decoder_attention_heads": ("encoder_attention_heads", 16),
    "decoder_ffn_dim": ("encoder_ffn_dim", 4096),
}


def _read_config(stated: Json) -> Json:
    for key, (of_encoder, default) in _SAME_AS_ENCODER.items():
        require(
            stated.get(key, default) == stated.get(of_encoder, default),
            f"{key} differs from {of_encoder}, which is not supported.",
        )
    decoder_layers = stated.get("decoder_layers", 12)
    return {"decoder_layers": None if decoder_layers == stated.get("encoder_layers") else decoder_layers}


def _write_config(config: BartConfig) -> Json:
    return {
        "decoder_layers": config.decoder_depth,
        "decoder_attention_heads": config.heads,
        "decoder_ffn_dim": config.mlp,
        "classifier_dropout": config.classifier_dropout,
    }


def _names_of_half(half: str, attentions: dict[str, str]) -> dict[str, str]:
    ours = f"{half}.stack.blocks"
    theirs = f"{half}.layers.{{}}"
    names = {
        f"{half}.positions.table": f"{half}.embed_positions.weight",
        f"{half}.positions.norm": f"{half}.layernorm_embedding",
        f"{ours}.mlp.up": f"{theirs}.fc1",
        f"{ours}.mlp.down": f"{theirs}.fc2",
        f"{ours}.mlp_norm": f"{theirs}.final_layer_norm",
    }
    for attention, name in attentions.items():
        names[f"{ours}.{attention}_norm"] = f"{theirs}.{name}_layer_norm"
        for part, projection in {"query": "q", "key": "k", "value": "v", "out": "out"}.items():
            names[f"{ours}.{attention}.{part}"] = f"{theirs}.{name}.{projection}_proj"
    return names


_NAMES = WeightNames(
    prefix="model",
    roots=("body.model.", ""),
    body={
        "words": "shared.weight",
        **_names_of_half("encoder", {"attention": "self_attn"}),
        **_names_of_half("decoder", {"attention": "self_attn", "cross": "encoder_attn"}),
    },
    heads={
        "none": {},
        "seq2seq": {},
        "classify": {"pooler": "classification_head.dense", "classes": "classification_head.out_proj"},
    },
    tied=dict.fromkeys(
        ("model.encoder.embed_tokens.weight", "model.decoder.embed_tokens.weight", "lm_head.weight"),
        "model.shared.weight",
    ),
    buffers=(".version",),
    zeros=("final_logits_bias",),
)

BART = Family(
    defaults=replace(SIZES["large"], vocab=50_265),
    sizes=SIZES,
    classes=class_names("Bart", *_NAMES.heads),
    config_keys={
        "layers": "encoder_layers",
        "embed": "d_model",
        "heads": "encoder_attention_heads",
        "mlp": "encoder_ffn_dim",
        "vocab": "vocab_size",
        "positions": "max_position_embeddings",
        "start_id": "decoder_start_token_id",
        "scale_embeddings": "scale_embedding",
        "activation": "activation_function",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "mlp_dropout": "activation_dropout",
        "head_dropout": "classifier_dropout",
        "init_std": "init_std",
    },
    fixed={
        "is_encoder_decoder": True,
        "tie_word_embeddings": True,
        "encoder_layerdrop": 0.0,
        "decoder_layerdrop": 0.0,
    },
    read_config=_read_config,
    write_config=_write_config,
    weight_names=lambda _: _NAMES,
    keeps_whitespace=True,
)
