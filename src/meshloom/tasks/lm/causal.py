"""What the tasks of a GPT-2 share: the loss on the next token, at the places that a task picks."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from meshloom.data.batches import Arrays
from meshloom.errors import require
from meshloom.models.heads import Head, Headed
from meshloom.nn.context import Context
from meshloom.nn.vocab_loss import vocab_loss
from meshloom.tasks.sequences import read
from meshloom.tasks.task import C, Dataset, Rows, Task, counts, perplexity
from meshloom.training.evaluation import Evaluation
from meshloom.training.metrics import Count, Loss, Mean, Metrics


class Causal(Task[C]):
    @property
    def head(self) -> Head:
        return Head("lm")

    def forward(self, model: Headed, rows: Rows, ctx: Context) -> tuple[Metrics, None]:
        counted = rows["numbers"] > 0
        total, right = vocab_loss(read(model, rows, ctx), model.body.words, rows["targets"], counted, ctx)
        weight = counted.sum(dtype=jnp.float32)
        metrics: Metrics = {
            **counts(rows),
            "predictions": Count(counted.sum()),
            "loss": Loss(total, weight),
            "accuracy": Mean(right, weight),
        }
        return metrics, None

    def marks(self, row: Arrays) -> Mapping[int, str]:
        at = row["at"].tolist() if "at" in row else itertools.count()
        return {place + 1: "" for place, number in zip(at, row["numbers"], strict=False) if number}

    def scores(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        return {"perplexity": perplexity(evaluation.figures["loss"])}


def require_text(texts: Sequence[str], places: Sequence[str]) -> None:
    for text, place in zip(texts, places, strict=True):
        require(not re.search("[\ud800-\udfff]", text), f"{place}: not valid UTF-8. Check its encoding.")
