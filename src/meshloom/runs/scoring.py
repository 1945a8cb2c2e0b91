"""A model's scores and predictions on some data."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from meshloom.data.batches import Batches
from meshloom.decode.generator import Generator
from meshloom.errors import require
from meshloom.nn.context import Context
from meshloom.runs.config import RunConfig
from meshloom.runs.portion import EVAL_SEED, Portion
from meshloom.tasks.task import Prediction, Task
from meshloom.training.evaluation import Evaluation, Evaluator

Metric = Callable[[Sequence[Any], Sequence[Any]], float]
"""Takes the predictions and the right answers, in the order of the data."""


class Scorer:
    def __init__(
        self, task: Task[Any], config: RunConfig, ctx: Context, metrics: Mapping[str, Metric]
    ) -> None:
        self._task, self._config, self._layout, self._metrics = task, config, ctx.layout, metrics
        self.on_batch: Callable[[int, int], None] = lambda done, total: None
        self._size = config.eval.batch or config.train.batch
        end, repeats = task.tokenizer.find("eos"), config.execution.deterministic
        self._evaluator = Evaluator(task.forward, ctx, deterministic=repeats)
        self._generator = Generator(config.decode, ctx, end=end, batch=self._size, deterministic=repeats)
        self.batches = functools.cache(self._plan)  # A run evaluates the same portions again and again.

    def check(self, portion: Portion) -> None:
        require(
            not self._metrics or portion.dataset.references,
            "Running text has no predictions to give a metric. Leave `metrics` out, or use labelled data.",
        )

    def _plan(self, portion: Portion) -> Batches:
        return portion.batches(
            self._config, self._layout, size=self._size, total=portion.sampled, seed=EVAL_SEED
        )

    def scores(self, model: Any, portion: Portion) -> dict[str, Any]:
        evaluation = self._evaluate(model, portion)
        scores = evaluation.figures | self._task.scores(portion.dataset, evaluation)
        del scores["fill"]
        if self._metrics:
            predicted = [each["prediction"] for each in self.predictions(model, portion, evaluation)]
            for name, metric in self._metrics.items():
                scores[name] = float(metric(predicted, portion.dataset.references))
        return scores

    def predictions(self, model: Any, portion: Portion, known: Evaluation | None = None) -> list[Prediction]:
        dataset = portion.dataset
        if dataset.prompts:
            return self._task.predictions(dataset, self.write(model, dataset.prompts))
        return self._task.predictions(dataset, (known or self._evaluate(model, portion)).outputs)

    def write(self, model: Any, prompts: Sequence[Sequence[int]]) -> list[list[int]]:
        return self._generator(model.body, prompts, on_batch=self.on_batch)

    def _evaluate(self, model: Any, portion: Portion) -> Evaluation:
        return self._evaluator(model, self.batches(portion), on_batch=self.on_batch)
