"""One function for each job, which returns a frozen config."""

from meshloom.recipes.chat_models import chat, dpo
from meshloom.recipes.encoder_decoders import seq2seq, t5_pretrain, translate
from meshloom.recipes.fine_tuning import classify, qa, tag
from meshloom.recipes.language_model import lm, rag
from meshloom.recipes.own import toy
from meshloom.recipes.pretraining import bert_pretrain
from meshloom.recipes.search import embed, rerank

__all__ = [
    "bert_pretrain",
    "chat",
    "classify",
    "dpo",
    "embed",
    "lm",
    "qa",
    "rag",
    "rerank",
    "seq2seq",
    "t5_pretrain",
    "tag",
    "toy",
    "translate",
]
