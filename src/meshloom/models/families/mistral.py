"""Mistral (Jiang et al., 2023): Llama with a sliding window in every layer."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from meshloom.models.families import llama
from meshloom.models.families.rope_config import read_rope, write_rope
from meshloom.models.family import Family, class_names
from meshloom.nn.attention.sliding import SlidingWindow
from meshloom.nn.rotary import Rotary


@dataclass(frozen=True, kw_only=True)
class MistralConfig(llama.LlamaLikeConfig):
    architecture: Literal["mistral"] = "mistral"
    window: int | None = 4096
    """How many tokens a token sees, itself included. None for all."""
    positions: int = 131_072

    sized: ClassVar[tuple[str, ...]] = (*llama.LlamaLikeConfig.sized, "head", "window")

    @property
    def sliding_window(self) -> SlidingWindow | None:
        return None if self.window is None else SlidingWindow(self.window)


SIZES = {
    "tiny": MistralConfig(layers=2, embed=128, heads=4, kv_heads=2, mlp=384, tie_output=True, window=64),
    "nemo": MistralConfig(
        layers=40,
        embed=5120,
        heads=32,
        kv_heads=8,
        head=128,
        mlp=14_336,
        vocab=131_072,
        norm_epsilon=1e-5,
        rope=Rotary(theta=1_000_000.0),
        window=None,
    ),
}

MISTRAL = Family(
    defaults=MistralConfig(layers=12, embed=1024, heads=16, kv_heads=8, mlp=2816, vocab=32_000),
    sizes=SIZES,
    classes=class_names("Mistral", "none", "lm", "classify", "tag"),
    config_keys={**llama.CONFIG_KEYS, "window": "sliding_window"},
    fixed={"layer_types": None},  # With that, `transformers` takes it for a Ministral.
    read_config=lambda stated: read_rope(stated, positions=MistralConfig.positions),
    write_config=lambda config: {**llama.write_heads(config), **write_rope(config.rope)},
    weight_names=llama.weight_names,
)
