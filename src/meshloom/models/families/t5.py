"""T5 (Raffel et al., 2020), and T5 1.1 and Flan-T5, which gate the feed-forward and untie the output."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

import jax

from meshloom.errors import require
from meshloom.models.config import SHAPE, Head
from meshloom.models.encoder_decoder import (
    DECODER_START_ID,
    EncoderDecoder,
    EncoderDecoderConfig,
    EncoderOrDecoder,
)
from meshloom.models.family import Family, Json, WeightNames, class_names
from meshloom.nn.attention.layer import Attention
from meshloom.nn.attention.spec import Feature
from meshloom.nn.mlp import Mlp
from meshloom.nn.module import Init
from meshloom.nn.norm import RmsNorm
from meshloom.nn.positions import RelativeBias


@dataclass(frozen=True, kw_only=True)
class T5Config(EncoderDecoderConfig):
    architecture: Literal["t5"] = "t5"
    head: int = 64
    """The size of each head, which need not be `embed` over `heads`."""
    gated: bool = False
    buckets: int = 32
    max_distance: int = 128

    sized: ClassVar[tuple[str, ...]] = (*SHAPE, "head", "gated", "activation", "tie_output")

    def __post_init__(self) -> None:
        self._require_positive("head")
        require(
            self.buckets >= 4 and self.buckets // 2 < self.max_distance <= 1 << 20,
            f"model.buckets is {self.buckets} and model.max_distance {self.max_distance}. There must be 4 or "
            f"more, and it must be above half their number and at most {1 << 20:,}.",
        )
        require(
            not (self.gated and self.activation == "gelu"),
            "An export of a gated T5 could not keep model.activation=gelu. Use gelu_new, as T5 1.1 does.",
        )
        super().__post_init__()

    @property
    def head_size(self) -> int:
        return self.head

    @property
    def mlp_matrices(self) -> int:
        return 3 if self.gated else 2

    def attention_features(self, *, training: bool) -> set[Feature]:
        return super().attention_features(training=training) | {"bias"}

    def build(self, key: jax.Array, head: Head) -> EncoderDecoder:
        init = Init(key, self.init_std, by_inputs=True)
        small = init.for_inputs(self.embed)

        def half(name: str, *, is_decoder: bool) -> EncoderOrDecoder:
            return EncoderOrDecoder(
                bias=RelativeBias.init(
                    small / name / "bias",
                    buckets=self.buckets,
                    heads=self.heads,
                    max_distance=self.max_distance,
                    causal=is_decoder,
                ),
                stack=self.stack(init / name, is_decoder=is_decoder, norm_first=True),
                norm=self.norm(),
                embedding_dropout=self.dropout,
                output_dropout=self.classifier_dropout,
            )

        return EncoderDecoder(
            words=self.embeddings(init / "words"),
            target_words=None,
            output=None if self.tie_output or head.kind == "none" else self.embeddings(small / "output"),
            encoder=half("encoder", is_decoder=False),
            decoder=half("decoder", is_decoder=True),
            output_scale=self.embed**-0.5 if self.tie_output else 1.0,
        )

    def attention(self, init: Init, *, causal: bool) -> Attention:
        return Attention.init(
            init,
            embed=self.embed,
            heads=self.heads,
            head=self.head,
            dropout=self.attention_dropout,
            causal=causal,
            bias=False,
            scaled=False,
        )

    def feed_forward(self, init: Init) -> Mlp:
        return Mlp.init(
            init,
            embed=self.embed,
            mlp=self.mlp,
            activation=self.activation,
            gated=self.gated,
            bias=False,
            dropout=self.dropout,
        )

    def norm(self) -> RmsNorm:
        return RmsNorm.init(embed=self.embed, epsilon=self.norm_epsilon)


_V1_1 = T5Config(layers=8, embed=512, heads=6, mlp=1024, gated=True, activation="gelu_new", tie_output=False)
SIZES = {
    "tiny": T5Config(layers=2, embed=128, heads=2, mlp=512),
    "small": T5Config(layers=6, embed=512, heads=8, mlp=2048),
    "base": T5Config(layers=12, embed=768, heads=12, mlp=3072),
    "large": T5Config(layers=24, embed=1024, heads=16, mlp=4096),
    "3b": T5Config(layers=24, embed=1024, heads=32, head=128, mlp=16_384),
    "11b": T5Config(layers=24, embed=1024, heads=128, head=128, mlp=65_536),
    "v1.1-small": _V1_1,
    "v1.1-base": replace(_V1_1, layers=12, embed=768, heads=12, mlp=2048),
    "v1.1-large": replace(_V1_1, layers=24, embed=1024, heads=16, mlp=2816),
    "v1.1-xl": replace(_V1_1, layers=24, embed=2048, heads=32, mlp=5120),
    "v1.1-xxl": replace(_V1_1, layers=24, embed=4096, heads=64, mlp=10_240),
}

CONFIG_KEYS = {
    "layers": "num_layers",
    "decoder_layers": "num_decoder_layers",
    "embed": "d_model",
    "heads": "num_heads",
    "mlp": "d_ff",
    "vocab": "vocab_size",
    "attention_dropout": "dropout_rate",
    "dropout": "dropout_rate",  # Of two settings with one key, the later is exported.
    "norm_epsilon": "layer_norm_epsilon",
    "init_std": "initializer_factor",
    "tie_output": "tie_word_embeddings",
}


def read_depth(stated: Json) -> Json:
    """With as many layers on each side, one setting changes both."""
    return {"decoder_layers": None} if stated.get("num_decoder_layers") == stated.get("num_layers") else {}


def _read_config(stated: Json) -> Json:
    projection = str(stated.get("feed_forward_proj", "relu"))
    # Version 5 of `transformers` calls every T5 tied, and marks the others by an unscaled output.
    is_untied = False in (stated.get("tie_word_embeddings"), stated.get("scale_decoder_outputs"))
    return {
        **read_depth(stated),
        "gated": projection.startswith("gated-"),
        "activation": "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-"),
        "tie_output": not is_untied,
    }


def _write_config(config: T5Config) -> Json:
    projection = f"gated-{config.activation.removesuffix('_new')}" if config.gated else config.activation
    return {"num_decoder_layers": config.decoder_depth, "feed_forward_proj": projection}


def body_names(*, gated: bool) -> dict[str, str]:
    def of_half(half: str, attentions: dict[str, str]) -> dict[str, str]:
        ours = f"{half}.stack.blocks"
        theirs = f"{half}.block.{{}}.layer"
        mlp = f"{theirs}.{len(attentions)}"
        names = {
            f"{half}.bias.table": f"{half}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
            f"{half}.norm": f"{half}.final_layer_norm",
            f"{ours}.mlp.gate": f"{mlp}.DenseReluDense.wi_0",
            f"{ours}.mlp.up": f"{mlp}.DenseReluDense.{'wi_1' if gated else 'wi'}",
            f"{ours}.mlp.down": f"{mlp}.DenseReluDense.wo",
            f"{ours}.mlp_norm": f"{mlp}.layer_norm",
        }
        for number, (attention, name) in enumerate(attentions.items()):
            names[f"{ours}.{attention}_norm"] = f"{theirs}.{number}.layer_norm"
            for part in ("query", "key", "value", "out"):
                names[f"{ours}.{attention}.{part}"] = f"{theirs}.{number}.{name}.{part[0]}"
        return names

    return {
        "words": "shared.weight",
        "target_words": "decoder.embed_tokens.weight",
        "output": "lm_head.weight",
        **of_half("encoder", {"attention": "SelfAttention"}),
        **of_half("decoder", {"attention": "SelfAttention", "cross": "EncDecAttention"}),
    }


def _weight_names(config: T5Config) -> WeightNames:
    copies = ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight"]
    if config.tie_output:
        copies.append("lm_head.weight")
    return WeightNames(
        prefix="",
        roots=("",),
        body=body_names(gated=config.gated),
        heads={"none": {}, "seq2seq": {}},
        tied=dict.fromkeys(copies, "shared.weight"),
        buffers=(".EncDecAttention.relative_attention_bias.weight",),
    )


T5 = Family(
    defaults=replace(SIZES["small"], vocab=32_128, attention_dropout=0.1),
    sizes=SIZES,
    classes=class_names("T5", "none", "seq2seq"),
    config_keys={
        **CONFIG_KEYS,
        "head": "d_kv",
        "buckets": "relative_attention_num_buckets",
        "max_distance": "relative_attention_max_distance",
    },
    fixed={"is_encoder_decoder": True, "decoder_start_token_id": DECODER_START_ID},
    read_config=_read_config,
    write_config=_write_config,
    weight_names=_weight_names,
    released_vocabs={32_000: 32_128},  # With the sentinels, and rounded up.
    overflows_float16=True,
)
