"""GPT-2 (Radford et al., 2019)."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import jax
from jaxtyping import Array, Float, Integer

from meshloom.mesh.param import Param
from meshloom.models.decoder import DecoderConfig
from meshloom.models.family import Family, Json, WeightNames, class_names
from meshloom.nn.attention.layer import Attention
from meshloom.nn.block import Block
from meshloom.nn.context import Context
from meshloom.nn.dropout import dropout
from meshloom.nn.embedding import embed_ids
from meshloom.nn.inputs import Tokens
from meshloom.nn.mlp import Activation, Mlp
from meshloom.nn.module import Init, module, static
from meshloom.nn.norm import LayerNorm
from meshloom.nn.stack import Stack
from meshloom.settings import ADJUSTABLE


@module
class Gpt2:
    words: Annotated[Param, "vocab embed"]
    positions: Annotated[Param, "positions embed"]
    stack: Stack
    norm: LayerNorm
    dropout: float = static()

    def __call__(
        self, tokens: Tokens, ctx: Context, indices: Integer[Array, "batch n"] | None = None
    ) -> Float[Array, "batch n embed"]:
        ctx = ctx.with_dropout(tokens)
        x = self.embed(tokens.ids, tokens.positions, ctx)
        x = dropout(x, self.dropout, (ctx / "embeddings").noise)
        x = self.stack(x, tokens.segments, ctx, indices)
        return self.norm(x, ctx)

    def embed(
        self, ids: Integer[Array, "batch seq"], positions: Integer[Array, "batch seq"], ctx: Context
    ) -> Float[Array, "batch seq embed"]:
        x = embed_ids(self.words, ids, ctx) + embed_ids(self.positions, positions, ctx)
        return x.astype(ctx.dtype)


@dataclass(frozen=True, kw_only=True)
class Gpt2Config(DecoderConfig):
    architecture: Literal["gpt2"] = "gpt2"
    positions: int = 1024
    activation: Activation = "gelu_new"
    norm_epsilon: float = 1e-5
    embedding_dropout: Annotated[float | None, ADJUSTABLE] = None
    """The same as `dropout`, unless set."""

    def body(self, init: Init) -> Gpt2:
        return Gpt2(
            words=self.embeddings(init / "words"),
            positions=(init / "positions").normal(positions=self.positions, embed=self.embed),
            stack=Stack.init(init / "stack", self.block, layers=self.layers),
            norm=self.norm(),
            dropout=self.dropout if self.embedding_dropout is None else self.embedding_dropout,
        )

    def block(self, init: Init) -> Block:
        attention = Attention.init(
            init / "attention",
            embed=self.embed,
            heads=self.heads,
            head=self.head_size,
            dropout=self.attention_dropout,
            causal=True,
        )
        mlp = Mlp.init(init / "mlp", embed=self.embed, mlp=self.mlp, activation=self.activation)
        # Each branch ends small, so that the sum of them all starts out no larger in a deeper model.
        out, down = jax.tree.map(lambda x: x * (2 * self.layers) ** -0.5, (attention.out, mlp.down))
        return Block(
            attention=replace(attention, out=out),
            attention_norm=self.norm(),
            mlp=replace(mlp, down=down),
            mlp_norm=self.norm(),
            norm_first=True,
            attention_output_dropout=self.dropout,
            mlp_output_dropout=self.dropout,
        )

    def norm(self) -> LayerNorm:
        return LayerNorm.init(embed=self.embed, epsilon=self.norm_epsilon)


SIZES = {
    "tiny": Gpt2Config(layers=2, embed=128, heads=2, mlp=512),
    "small": Gpt2Config(layers=12, embed=768, heads=12, mlp=3072),
    "medium": Gpt2Config(layers=24, embed=1024, heads=16, mlp=4096),
    "large": Gpt2Config(layers=36, embed=1280, heads=20, mlp=5120),
    "xl": Gpt2Config(layers=48, embed=1600, heads=25, mlp=6400),
}


def _read_config(stated: Json) -> Json:
    settings: dict[str, Any] = {}
    if stated.get("n_inner") is None and isinstance(stated.get("n_embd"), int):
        settings["mlp"] = 4 * stated["n_embd"]
    if stated.get("embd_pdrop") == stated.get("resid_pdrop"):
        settings["embedding_dropout"] = None  # So that one setting changes both.
    return settings


def _write_config(config: Gpt2Config) -> Json:
    return {"embd_pdrop": config.dropout} if config.embedding_dropout is None else {}


_WEIGHT_NAMES = WeightNames(
    prefix="transformer",
    body={
        "words": "wte.weight",
        "positions": "wpe.weight",
        "norm": "ln_f",
        "stack.blocks.attention.query": "h.{}.attn.c_attn",
        "stack.blocks.attention.key": "h.{}.attn.c_attn",
        "stack.blocks.attention.value": "h.{}.attn.c_attn",
        "stack.blocks.attention.out": "h.{}.attn.c_proj",
        "stack.blocks.attention_norm": "h.{}.ln_1",
        "stack.blocks.mlp.up": "h.{}.mlp.c_fc",
        "stack.blocks.mlp.down": "h.{}.mlp.c_proj",
        "stack.blocks.mlp_norm": "h.{}.ln_2",
    },
    heads={
        "none": {},
        "lm": {},
        "classify": {"classes": "score"},
        "tag": {"classes": "classifier"},
        "qa": {"classes": "qa_outputs"},
    },
    tied={"lm_head.weight": "transformer.wte.weight"},
    buffers=(".attn.bias", ".attn.masked_bias"),
    inputs_first=True,
)

GPT2 = Family(
    defaults=replace(SIZES["small"], vocab=50_257, attention_dropout=0.1, embedding_dropout=0.1),
    sizes=SIZES,
    classes=class_names("GPT2", "none", "classify", "tag", "qa") | {"lm": "GPT2LMHeadModel"},
    config_keys={
        "layers": "n_layer",
        "embed": "n_embd",
        "heads": "n_head",
        "mlp": "n_inner",
        "vocab": "vocab_size",
        "positions": "n_positions",
        "activation": "activation_function",
        "dropout": "resid_pdrop",
        "attention_dropout": "attn_pdrop",
        "embedding_dropout": "embd_pdrop",
        "norm_epsilon": "layer_norm_epsilon",
        "init_std": "initializer_range",
    },
    fixed={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
        "tie_word_embeddings": True,
    },
    read_config=_read_config,
    write_config=_write_config,
    weight_names=lambda _: _WEIGHT_NAMES,
)
