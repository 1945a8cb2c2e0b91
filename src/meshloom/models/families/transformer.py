"""The original Transformer (Vaswani et al., 2017). `transformers` lacks it, so it is stored as T5 is."""

from dataclasses import dataclass, replace
from typing import Literal

import jax

from meshloom.models.config import Head
from meshloom.models.encoder_decoder import EncoderDecoder, EncoderDecoderConfig, EncoderOrDecoder
from meshloom.models.families import t5
from meshloom.models.family import Family, WeightNames, class_names
from meshloom.nn.mlp import Mlp
from meshloom.nn.module import Init


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(EncoderDecoderConfig):
    architecture: Literal["transformer"] = "transformer"
    share_embeddings: bool = True
    norm_first: bool = True
    """As in the authors' later code and in MLPerf's, which train more stably than the paper's order."""
    init_std: float = 0.7
    """About the small initialisation of Nguyen and Salazar (2019)."""

    def build(self, key: jax.Array, head: Head) -> EncoderDecoder:
        init = Init(key, self.init_std, by_inputs=True)
        tables = Init(key, self.embed**-0.5)  # The embeddings are scaled up by as much when they are read.

        def half(name: str, *, is_decoder: bool) -> EncoderOrDecoder:
            return EncoderOrDecoder(
                bias=None,
                stack=self.stack(init / name, is_decoder=is_decoder, norm_first=self.norm_first),
                norm=self.norm() if self.norm_first else None,
                embedding_dropout=self.dropout,
                output_dropout=self.head_dropout or 0.0,
            )

        return EncoderDecoder(
            words=self.embeddings(tables / "words"),
            target_words=None if self.share_embeddings else self.embeddings(tables / "target words"),
            output=None if self.tie_output or head.kind == "none" else self.embeddings(tables / "output"),
            encoder=half("encoder", is_decoder=False),
            decoder=half("decoder", is_decoder=True),
            output_scale=1.0,
        )

    def feed_forward(self, init: Init) -> Mlp:
        return Mlp.init(init, embed=self.embed, mlp=self.mlp, activation=self.activation)


SIZES = {
    "tiny": TransformerConfig(layers=2, embed=128, heads=2, mlp=512),
    "small": TransformerConfig(layers=3, embed=256, heads=4, mlp=1024),
    "base": TransformerConfig(layers=6, embed=512, heads=8, mlp=2048),
    "big": TransformerConfig(layers=6, embed=1024, heads=16, mlp=4096),
}

_OWN_KEYS = ("attention_dropout", "activation", "share_embeddings", "norm_first")
_WEIGHT_NAMES = WeightNames(
    prefix="", roots=("",), body=t5.body_names(gated=False), heads={"none": {}, "seq2seq": {}}
)

TRANSFORMER = Family(
    defaults=replace(SIZES["base"], vocab=32_768),
    sizes=SIZES,
    classes=class_names("Transformer", "none", "seq2seq"),
    config_keys=t5.CONFIG_KEYS | {name: name for name in _OWN_KEYS},
    fixed=t5.T5.fixed,
    read_config=t5.read_depth,
    write_config=lambda config: {"num_decoder_layers": config.decoder_depth},
    weight_names=lambda _: _WEIGHT_NAMES,
)
