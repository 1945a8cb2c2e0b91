"""A job without its data: every example has the full length, and the vocabulary is the size's usual one."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from meshloom.config.run_config import RunConfig
from meshloom.data.batches import Microbatches
from meshloom.jobs import setup as fitting
from meshloom.jobs.job import Compilable
from meshloom.mesh.local import local_shards
from meshloom.tokenization import wordpiece
from meshloom.tokenization.loading import load_tokenizer
from meshloom.tokenization.tokenizer import Tokenizer

_T5_VOCABULARIES = {32_000: 32_128}  # With the sentinels, and rounded up, as released.


class Sketch(Compilable):
    def __init__(self, config: RunConfig) -> None:
        self.layout = fitting.open_layout(config)
        model = config.model
        data = config.data
        task = config.task
        usual = _T5_VOCABULARIES.get(data.vocab_size) if model.architecture == "t5" else None
        named = data.tokenizer and load_tokenizer(data.tokenizer, lowercase=data.lowercase).size
        model = replace(model, vocab=model.vocab or named or usual or data.vocab_size)
        if hasattr(task, "labels") and not task.labels:
            task = replace(task, labels=("score",) if getattr(task, "regression", False) else ("no", "yes"))
        self.config = config = fitting.with_dtype(replace(config, model=model, task=task))
        unused = Tokenizer(
            wordpiece.from_vocabulary(wordpiece.SPECIALS, lowercase=False), name="no tokenizer"
        )
        self.task = config.make_task(unused)
        self.loss = self.task.loss
        self.ctx = fitting.make_context(config, self.layout)
        self.blueprint = fitting.blueprint(config, self.task.head, self.layout, steps=config.train.steps or 1)

    @property
    def rows(self) -> int:
        row = self.task.blank_row()
        train = self.config.train
        tokens = len(row["tokens"]) + len(row.get("target_tokens", ()))
        return max(train.batch_tokens // tokens, 1) if train.batch_tokens else train.batch

    def usual_batches(self) -> list[Any]:
        row = self.task.blank_row()
        passes = min(self.config.execution.microbatches, self.rows)
        rows = math.ceil(self.rows / (passes * self.layout.batch_shards)) * len(local_shards(self.layout))
        return [Microbatches({name: np.broadcast_to(x, (passes, rows, len(x))) for name, x in row.items()})]
