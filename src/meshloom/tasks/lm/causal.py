"""What the tasks of a GPT-2 share: the loss on the next token, at the places that a task picks."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from meshloom.data.batches import Arrays
from meshloom.errors import require
from meshloom.models import gpt2
from meshloom.models.heads import Headed
from meshloom.nn.context import Context
from meshloom.nn.vocab_loss import vocab_loss
from meshloom.tasks.sequences import read
from meshloom.tasks.task import C, Dataset, Rows, Task, counts, perplexity, token_metrics
from meshloom.training.evaluation import Evaluation
from meshloom.training.metrics import Metrics


class Causal(Task[C]):
    kind = "lm"
    usual_model = gpt2.SIZES["small"]

    def forward(self, model: Headed, rows: Rows, ctx: Context) -> tuple[Metrics, None]:
        counted = rows["numbers"] > 0
        total, right = vocab_loss(read(model, rows, ctx), model.body.words, rows["targets"], counted, ctx)
        return counts(rows) | token_metrics(total, right, counted=counted), None

    def marks(self, row: Arrays) -> Mapping[int, str]:
        at = row["at"].tolist() if "at" in row else itertools.count()
        return {place + 1: "" for place, number in zip(at, row["numbers"], strict=False) if number}

    def scores(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        return {"perplexity": perplexity(evaluation.figures["loss"])}


def require_text(texts: Sequence[str], places: Sequence[str]) -> None:
    for text, place in zip(texts, places, strict=True):
        require(not re.search("[\ud800-\udfff]", text), f"{place}: not valid UTF-8. Check its encoding.")
