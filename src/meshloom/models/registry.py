"""The list of families."""

from collections.abc import Mapping
from dataclasses import replace

from meshloom.models.config import ModelConfig
from meshloom.models.families import (
    albert,
    bart,
    bert,
    distilbert,
    gemma,
    gpt2,
    llama,
    mistral,
    mixtral,
    modernbert,
    qwen,
    roberta,
    t5,
    transformer,
)
from meshloom.models.family import Family

FAMILIES: Mapping[str, Family] = {
    family.name: family
    for family in (
        bert.BERT,
        roberta.ROBERTA,
        roberta.XLM_ROBERTA,
        distilbert.DISTILBERT,
        albert.ALBERT,
        modernbert.MODERNBERT,
        gpt2.GPT2,
        llama.LLAMA,
        mistral.MISTRAL,
        mixtral.MIXTRAL,
        qwen.QWEN2,
        qwen.QWEN3,
        qwen.QWEN3_MOE,
        gemma.GEMMA2,
        gemma.GEMMA3,
        t5.T5,
        bart.BART,
        transformer.TRANSFORMER,
    )
}


def family_of(config: ModelConfig) -> Family:
    return FAMILIES[config.model_type]


def with_architecture(config: ModelConfig, architecture: str) -> ModelConfig:
    """The config on which a new architecture's settings go: this one, if it has the same settings."""
    family = FAMILIES.get(architecture)
    if family is None or type(family.defaults) is type(config):
        return config
    other = replace(family.defaults, vocab=None)
    if other.structure == "encoder-decoder":
        # The recipe's dropout holds, and not that of the released models.
        return replace(other, dropout=config.dropout, attention_dropout=config.attention_dropout)
    return other
