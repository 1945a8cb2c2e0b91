"""BERT, RoBERTa, XLM-R and DistilBERT as `transformers` stores them."""

from dataclasses import replace

from meshloom.models.bert import SIZES
from meshloom.pretrained.family import Family

_BASE = replace(SIZES["base"], vocab=30_522, attention_dropout=0.1)
_EMBEDDINGS = {
    "words": "embeddings.word_embeddings.weight",
    "positions": "embeddings.position_embeddings.weight",
    "norm": "embeddings.LayerNorm",
}
_MASKED_WORDS = {
    "transform": "cls.predictions.transform.dense",
    "transform_norm": "cls.predictions.transform.LayerNorm",
    "word_bias": "cls.predictions.bias",
}

BERT = Family(
    title="Bert",
    prefix="bert",
    defaults=_BASE,
    keys={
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
    body={
        **_EMBEDDINGS,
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

ROBERTA = replace(
    BERT,
    title="Roberta",
    prefix="roberta",
    defaults=replace(_BASE, architecture="roberta", vocab=50_265),
    fixed={**BERT.fixed, "pad_token_id": 1},  # Positions are counted from it.
    heads={
        "none": {"pooler": "roberta.pooler.dense"},
        "masked-lm": {
            "transform": "lm_head.dense",
            "transform_norm": "lm_head.layer_norm",
            "word_bias": "lm_head.bias",
        },
        "classify": {"pooler": "classifier.dense", "classes": "classifier.out_proj"},
        "tag": {"classes": "classifier"},
        "qa": {"classes": "qa_outputs"},
    },
    tied={
        "lm_head.decoder.weight": "roberta.embeddings.word_embeddings.weight",
        "lm_head.decoder.bias": "lm_head.bias",
    },
)

XLM_ROBERTA = replace(ROBERTA, title="XLMRoberta", defaults=replace(_BASE, architecture="xlm-roberta"))

DISTILBERT = Family(
    title="DistilBert",
    prefix="distilbert",
    defaults=replace(_BASE, architecture="distilbert", layers=6, head_dropout=0.2),
    keys={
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
    body={
        **_EMBEDDINGS,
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
