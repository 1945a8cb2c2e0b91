"""DistilBERT (Sanh et al., 2019): BERT without token types, under other names."""

from dataclasses import replace

from meshloom.models.families.bert import BERT, BUFFERS, EMBEDDINGS, SIZES, BertConfig
from meshloom.models.family import Family, Json, WeightNames, class_names

_NAMES = WeightNames(
    prefix="distilbert",
    buffers=BUFFERS,
    body={
        **EMBEDDINGS,
        "stack.blocks.attention.query": "transformer.layer.{}.attention.q_lin",
        "stack.blocks.attention.key": "transformer.layer.{}.attention.k_lin",
        "stack.blocks.attention.value": "transformer.layer.{}.attention.v_lin",
        "stack.blocks.attention.out": "transformer.layer.{}.attention.out_lin",
        "stack.blocks.attention_norm": "transformer.layer.{}.sa_layer_norm",
        "stack.blocks.mlp.up": "transformer.layer.{}.ffn.lin1",
        "stack.blocks.mlp.down": "transformer.layer.{}.ffn.lin2",
        "stack.blocks.mlp_norm": "transformer.layer.{}.output_layer_norm",
    },
    heads={
        "none": {},
        "masked-lm": {
            "transform": "vocab_transform",
            "transform_norm": "vocab_layer_norm",
            "word_bias": "vocab_projector.bias",
        },
        "classify": {"pooler": "pre_classifier", "classes": "classifier"},
        "tag": {"classes": "classifier"},
        "qa": {"classes": "qa_outputs"},
    },
    tied={"vocab_projector.weight": "distilbert.embeddings.word_embeddings.weight"},
)


def _write_head_dropout(config: BertConfig) -> Json:
    return {"seq_classif_dropout": config.dropout} if config.head_dropout is None else {}


DISTILBERT = Family(
    defaults=replace(BERT.defaults, architecture="distilbert", layers=6, head_dropout=0.2),
    sizes=SIZES,
    classes=class_names("DistilBert", *_NAMES.heads),
    config_keys={
        "layers": "n_layers",
        "embed": "dim",
        "heads": "n_heads",
        "mlp": "hidden_dim",
        "vocab": "vocab_size",
        "positions": "max_position_embeddings",
        "activation": "activation",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "head_dropout": "seq_classif_dropout",
        "init_std": "initializer_range",
    },
    fixed={"tie_word_embeddings": True},
    write_config=_write_head_dropout,
    weight_names=lambda _: _NAMES,
)
