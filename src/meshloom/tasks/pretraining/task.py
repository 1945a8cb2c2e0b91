"""The pretraining task: which examples a store gives, and the loss on them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Integer

from meshloom.data.batches import Arrays
from meshloom.data.corpus import Corpus, DataConfig
from meshloom.errors import require
from meshloom.models.bert import BertConfig, PretrainingBert
from meshloom.models.heads import Head
from meshloom.nn.context import Context
from meshloom.nn.embedding import cross_entropy
from meshloom.nn.segments import Segments
from meshloom.tasks.pretraining.from_records import RecordExamples
from meshloom.tasks.pretraining.from_text import TextExamples
from meshloom.tasks.pretraining.masking import PretrainingConfig
from meshloom.tasks.pretraining.rows import row_room
from meshloom.tasks.task import Dataset, Raw, Rows, Task, blank_row, counts, sums
from meshloom.training.metrics import Count, Loss, Mean, Metrics


class Pretraining(Task[PretrainingConfig]):
    Config = PretrainingConfig
    kind = "masked-lm"
    length = 128

    @classmethod
    def open(cls, paths: Sequence[str], data: DataConfig, *, cache: Path, labelled: bool = True) -> Raw:
        return Corpus(paths, data, cache=cache)

    @property
    def head(self) -> Head:
        return Head("pretraining" if self.model.architecture == "bert" else "masked-lm")

    @property
    def score_names(self) -> Sequence[str]:
        pairs = ("nsp_loss", "nsp_accuracy") * self.config.next_sentence
        return ("loss", "mlm_loss", "mask_loss", "accuracy", *pairs)

    def dataset(self, raw: Raw, *, labelled: bool = True) -> Dataset:
        assert isinstance(raw, Corpus)
        assert isinstance(self.model, BertConfig)
        config = self.config
        store = raw.store(self.tokenizer)
        length = self.data.length
        require(
            not config.next_sentence or (self.model.architecture == "bert" and self.model.types > 1),
            "Predicting the next sentence needs BERT with 2 token types. Use --set task.next_sentence=false.",
        )
        if store.kind != "bert-records":
            text = TextExamples(store, self.tokenizer, config, length=length, cache=self.cache)
            return Dataset(text, store.fingerprint, str(text))
        require(
            config == PretrainingConfig(next_sentence=config.next_sentence),
            "TFRecords come with their masks, so task.mask_rate, task.max_predictions and task.whole_word "
            "would do nothing. Leave them unset, or train from the text.",
        )
        records = RecordExamples(store, self.tokenizer, length=length, cache=self.cache)
        return Dataset(records, store.fingerprint, str(records))

    def forward(self, model: PretrainingBert, rows: Rows, ctx: Context) -> tuple[Metrics, None]:
        next_sentence = self.config.next_sentence
        places = [rows["predict_at"], rows["starts_at"]] if next_sentence else [rows["predict_at"]]
        hidden = encode(model, rows, ctx, at=jnp.concatenate(places, axis=1))
        at_predictions, at_starts = jnp.split(hidden, [rows["predict_at"].shape[1]], axis=1)
        losses, right = cross_entropy(model.word_logits(at_predictions, ctx), rows["targets"])
        metrics: dict[str, Loss | Mean | Count] = {
            **counts(rows),
            "predictions": Count(rows["is_prediction"].sum()),
            "mlm_loss": Loss(*sums(losses, rows["is_prediction"])),
            "accuracy": Mean(*sums(right, rows["is_prediction"])),
            # Leaves out the predictions at which the model is shown a token, half the time the right one.
            "mask_loss": Mean(*sums(losses, rows["is_mask"])),
        }
        if next_sentence:
            losses, right = cross_entropy(model.pair_logits(at_starts, ctx), rows["random_next"])
            metrics["nsp_loss"] = Loss(*sums(losses, rows["is_example"]))
            metrics["nsp_accuracy"] = Mean(*sums(right, rows["is_example"]))
        return metrics, None

    def blank_row(self) -> Arrays:
        length = self.data.length
        room = row_room(length=length, predictions=self.config.predictions_per_row(length))
        numbers = {"predict_at": room[1], "targets": room[1], "starts_at": room[2], "random_next": room[2]}
        flags = {"is_prediction": room[1], "is_mask": room[1], "is_example": room[2]}
        row = blank_row(length) | {name: np.zeros(size, np.int32) for name, size in numbers.items()}
        return row | {name: np.zeros(size, bool) for name, size in flags.items()}

    def marks(self, row: Arrays) -> Mapping[int, str]:
        places = zip(row["predict_at"].tolist(), row["targets"].tolist(), row["is_prediction"], strict=True)
        return {at: self.tokenizer.spell(target) for at, target, is_real in places if is_real}

    def flops(self, counts: Mapping[str, int]) -> float:
        return super().flops(counts) + 6 * counts["predictions"] * self.model.embed**2


def encode(
    model: PretrainingBert, rows: Rows, ctx: Context, at: Integer[Array, "batch n"] | None = None
) -> Float[Array, "batch n embed"]:
    ctx = ctx.for_tokens(rows["example_bits"], rows["positions"])
    segments = Segments(rows["segments"], rows["positions"])
    return model.encoder(rows["tokens"], rows["types"], segments, ctx, at)
