"""One function for each job, which returns a frozen config."""

from meshloom.recipes.pretraining import bert_pretrain

__all__ = ["bert_pretrain"]
