"""The pretraining task: which examples a store gives, and the loss on them."""

from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Integer

from meshloom.data.store import Store
from meshloom.data.tokenizer import Tokenizer
from meshloom.errors import require
from meshloom.models.bert import BertConfig, PretrainingBert
from meshloom.nn.attention import Segments
from meshloom.nn.context import Context
from meshloom.nn.embedding import cross_entropy
from meshloom.tasks.pretraining.from_records import RecordExamples
from meshloom.tasks.pretraining.from_text import TextExamples
from meshloom.tasks.pretraining.masking import PretrainingConfig
from meshloom.training.metrics import Count, Loss, Mean, Metrics

Rows = Mapping[str, jax.Array]


def make_examples(
    store: Store, tokenizer: Tokenizer, config: PretrainingConfig, *, length: int, cache: Path
) -> TextExamples | RecordExamples:
    if store.kind == "text":
        return TextExamples(store, tokenizer, config, length=length, cache=cache)
    return RecordExamples(store, tokenizer, length=length, cache=cache)


def check_masking_applies(store: Store, config: PretrainingConfig) -> None:
    require(
        store.kind == "text" or config == PretrainingConfig(next_sentence=config.next_sentence),
        "TFRecords come with their masks, so task.mask_rate, task.max_predictions and task.whole_word would "
        "do nothing. Leave them unset, or train from the text.",
    )


def encode(
    model: PretrainingBert, rows: Rows, ctx: Context, at: Integer[Array, "batch n"] | None = None
) -> Float[Array, "batch n embed"]:
    ctx = ctx.for_tokens(rows["example_bits"], rows["positions"])
    segments = Segments(rows["segments"], rows["positions"])
    return model.encoder(rows["tokens"], rows["types"], segments, ctx, at)


def pretraining_loss(
    model: PretrainingBert, rows: Rows, ctx: Context, *, next_sentence: bool = True
) -> Metrics:
    places = [rows["predict_at"], rows["starts_at"]] if next_sentence else [rows["predict_at"]]
    hidden = encode(model, rows, ctx, at=jnp.concatenate(places, axis=1))
    at_predictions, at_starts = jnp.split(hidden, [rows["predict_at"].shape[1]], axis=1)
    logits = model.word_logits(at_predictions, ctx)
    losses, right = cross_entropy(logits, rows["targets"])
    is_token = rows["segments"] > 0
    metrics: dict[str, Loss | Mean | Count] = {
        "examples": Count(rows["is_example"].sum()),
        "tokens": Count(is_token.sum()),
        "predictions": Count(rows["is_prediction"].sum()),
        "fill": Mean(is_token.sum(), jnp.asarray(is_token.size)),
        "mlm_loss": Loss(*_sums(losses, rows["is_prediction"])),
        "accuracy": Mean(*_sums(right, rows["is_prediction"])),
        # Leaves out the predictions at which the model is shown a token, half the time the right one.
        "mask_loss": Mean(*_sums(losses, rows["is_mask"])),
    }
    if next_sentence:
        logits = model.pair_logits(at_starts, ctx)
        losses, right = cross_entropy(logits, rows["random_next"])
        metrics["nsp_loss"] = Loss(*_sums(losses, rows["is_example"]))
        metrics["nsp_accuracy"] = Mean(*_sums(right, rows["is_example"]))
    return metrics


def score_names(config: PretrainingConfig) -> list[str]:
    """The metrics by which one checkpoint can be better than another."""
    return ["loss", "mlm_loss", "mask_loss", "accuracy", *["nsp_loss", "nsp_accuracy"] * config.next_sentence]


def training_flops(model: BertConfig, counts: Mapping[str, int]) -> float:
    """A step's matrix products, forward and back, as usually counted: every layer on every token."""
    length = counts["tokens"] / max(counts["examples"], 1)
    per_token = model.layers * model.embed * (4 * model.embed + 2 * model.mlp + 2 * length)
    per_prediction = model.embed * (model.embed + (model.vocab or 0))
    return 6 * (counts["tokens"] * per_token + counts["predictions"] * per_prediction)


def _sums(values: jax.Array, counted: Bool[Array, "batch n"]) -> tuple[jax.Array, jax.Array]:
    return jnp.where(counted, values.astype(jnp.float32), 0).sum(), counted.sum(dtype=jnp.float32)
