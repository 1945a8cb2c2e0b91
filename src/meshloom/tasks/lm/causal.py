"""What the tasks of a decoder share: the loss on the next token, at the positions that a task picks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

import jax
import jax.numpy as jnp

from meshloom.errors import require
from meshloom.models.config import Head
from meshloom.models.decoder import CausalLM
from meshloom.nn.context import Context
from meshloom.nn.inputs import Segments
from meshloom.nn.log_probs import TokenLogProbs, token_log_probs
from meshloom.nn.unpadding import pad, unpad, without_padding
from meshloom.settings import DECIDED_ONCE
from meshloom.tasks.features import Dataset
from meshloom.tasks.shared.batches import Batch
from meshloom.tasks.shared.losses import counts, next_token_metrics
from meshloom.tasks.shared.metrics import perplexity
from meshloom.tasks.task import Objective, Scores
from meshloom.tokenization.tokenizer import Tokenizer
from meshloom.training.evaluation import Evaluation, Outputs
from meshloom.training.metrics import Metrics


@dataclass(frozen=True, kw_only=True)
class CausalConfig:
    add_bos: Annotated[Literal["auto"] | bool, DECIDED_ONCE] = "auto"
    """Whether each text begins with the start token. With "auto", it does if the tokenizer would add it."""
    space_before_parts: Annotated[Literal["auto"] | bool, DECIDED_ONCE] = "auto"
    """Whether SentencePiece's first space also goes before a completion, and each part of a prompt.

    With "auto" it does not, unless the run began so.
    """

    def for_later_parts(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer if self.space_before_parts is True else tokenizer.continuation

    def start_ids(self, tokenizer: Tokenizer) -> list[int]:
        add_bos = tokenizer.adds_bos if self.add_bos == "auto" else self.add_bos
        return [tokenizer.special("bos")] if add_bos else []

    def resolved(self, tokenizer: Tokenizer) -> Self:
        add_bos = bool(self.start_ids(tokenizer))
        return replace(self, add_bos=add_bos, space_before_parts=self.space_before_parts is True)


class NextTokenObjective(Objective[Any]):
    @property
    def head(self) -> Head:
        return Head("lm")

    def __call__(self, model: CausalLM, batch: Batch, ctx: Context) -> tuple[Metrics, None]:
        result = _next_tokens(model, batch, ctx, may_round=ctx.is_training)
        return counts(batch.tokens) | next_token_metrics(result, batch.mask), None


class NextTokenScores(Scores[Any]):
    @property
    def names(self) -> Sequence[str]:
        return ("loss", "perplexity", "accuracy")

    def compute(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        return {"perplexity": perplexity(evaluation.figures["loss"])}


def label_log_probs(model: CausalLM, batch: Batch, ctx: Context) -> jax.Array:
    """In the shape of the labels, with zeros for their padding."""
    return _next_tokens(model, batch, ctx).log_probs


def _next_tokens(model: CausalLM, batch: Batch, ctx: Context, *, may_round: bool = False) -> TokenLogProbs:
    """The logits are computed for a shard's labels end to end, of which there are no more than its tokens."""
    tokens = batch.tokens
    hidden = model.body(tokens, ctx, batch.indices)
    is_label = jnp.asarray(batch.mask, jnp.int32)
    max_fill = min(tokens.computed / is_label.size, 1)
    segments = without_padding(Segments(is_label, is_label, max_fill), ctx.layout)
    hidden, labels, mask = (unpad(x, segments) for x in (hidden, batch.labels, batch.mask))
    result = token_log_probs(
        hidden, model.output_embeddings, labels, mask, ctx, soft_cap=model.soft_cap, may_round=may_round
    )
    return result._replace(log_probs=pad(result.log_probs, segments), is_top=pad(result.is_top, segments))


def log_probs_forward(model: CausalLM, batch: Batch, ctx: Context) -> tuple[Metrics, Outputs]:
    """For an evaluation that gives each label's."""
    return {}, batch.outputs(label_log_probs(model, batch, ctx))


def predicted_tokens(row: Batch) -> Mapping[int, str]:
    """For the preview. The loss is on the token after each one that is read."""
    return {index + 1: "" for index in row.labels_by_index()}


def require_text(texts: Sequence[str], locations: Sequence[str]) -> None:
    for text, location in zip(texts, locations, strict=True):
        require(not re.search("[\ud800-\udfff]", text), f"{location}: not valid UTF-8. Check its encoding.")


def require_space(prompts: Sequence[list[int]], locations: Sequence[str], max_length: int) -> None:
    for ids, location in zip(prompts, locations, strict=True):
        require(
            len(ids) < max_length,
            f"{location}: this prompt has {len(ids):,} tokens, which leaves none of the model's "
            f"{max_length:,} positions to generate in. Shorten it.",
        )
