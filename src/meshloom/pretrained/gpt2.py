"""GPT-2 as `transformers` stores it."""

from dataclasses import replace

from meshloom.models.gpt2 import SIZES
from meshloom.pretrained.family import Family

GPT2 = Family(
    title="GPT2",
    prefix="transformer",
    defaults=replace(SIZES["small"], vocab=50_257, attention_dropout=0.1, embedding_dropout=0.1),
    keys={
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
    inputs_first=True,
)
