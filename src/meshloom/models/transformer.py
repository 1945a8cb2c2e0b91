"""The original Transformer (Vaswani et al., 2017)."""

from dataclasses import dataclass
from typing import Literal

import jax

from meshloom.models.encoder_decoder import EncoderDecoder, EncoderDecoderConfig, Side
from meshloom.nn.module import Init


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(EncoderDecoderConfig):
    architecture: Literal["transformer"] = "transformer"
    share_embeddings: bool = True
    norm_first: bool = True
    """As in the authors' later code and in MLPerf's, which train more stably than the paper's order."""
    init_std: float = 0.7
    """About the small initialisation of Nguyen and Salazar (2019)."""

    def model(self, key: jax.Array) -> EncoderDecoder:
        init = Init(key, self.init_std, by_inputs=True)
        rate = self.dropout
        tables = Init(key, self.embed**-0.5)  # The embeddings are scaled up by as much when they are read.

        def side(name: str, *, decodes: bool) -> Side:
            stack = self.side_stack(init / name, decodes=decodes, norm_first=self.norm_first)
            return Side(
                None, stack, self.norm() if self.norm_first else None, (rate, self.head_dropout or 0.0)
            )

        return EncoderDecoder(
            words=self.words(tables / "words"),
            target_words=None if self.share_embeddings else self.words(tables / "target words"),
            output=None if self.tie_output else self.words(tables / "output"),
            encoder=side("encoder", decodes=False),
            decoder=side("decoder", decodes=True),
            output_scale=1.0,
        )


SIZES = {
    "tiny": TransformerConfig(layers=2, embed=128, heads=2, mlp=512),
    "small": TransformerConfig(layers=3, embed=256, heads=4, mlp=1024),
    "base": TransformerConfig(layers=6, embed=512, heads=8, mlp=2048),
    "big": TransformerConfig(layers=6, embed=1024, heads=16, mlp=4096),
}
