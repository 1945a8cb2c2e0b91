"""RoBERTa (Liu et al., 2019) and XLM-R (Conneau et al., 2020): BERT under other names."""

from dataclasses import replace

from meshloom.models.families import bert
from meshloom.models.families.bert import BERT
from meshloom.models.family import class_names

_NAMES = replace(
    bert.NAMES,
    prefix="roberta",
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

ROBERTA = replace(
    BERT,
    defaults=replace(BERT.defaults, architecture="roberta", vocab=50_265),
    classes=class_names("Roberta", *_NAMES.heads),
    fixed={**BERT.fixed, "pad_token_id": 1},  # Positions are counted from it.
    weight_names=lambda _: _NAMES,
    keeps_whitespace=True,
)
XLM_ROBERTA = replace(
    ROBERTA,
    defaults=replace(BERT.defaults, architecture="xlm-roberta"),
    classes=class_names("XLMRoberta", *_NAMES.heads),
    keeps_whitespace=False,
)
