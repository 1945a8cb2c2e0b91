"""A model's scores and predictions on some data."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from meshloom.config.run_config import RunConfig
from meshloom.data.batches import Batches
from meshloom.decode.generator import Generator
from meshloom.errors import require
from meshloom.jobs.splits import EVAL_SEED, Split
from meshloom.models.heads import Headed
from meshloom.nn.context import Context
from meshloom.tasks.task import Dataset, Prediction, Task
from meshloom.training.evaluation import Evaluation, Evaluator

Metric = Callable[[Sequence[Any], Sequence[Any]], float]
"""Takes the predictions and the right answers, in the order of the data."""

_SAMPLES = 5


class Scored(NamedTuple):
    scores: dict[str, Any]
    samples: list[dict[str, str]]
    """A few predictions, each with its input and its target."""


class Scorer:
    def __init__(
        self, task: Task[Any], config: RunConfig, ctx: Context, metrics: Mapping[str, Metric]
    ) -> None:
        self._task = task
        self._config = config
        self._layout = ctx.layout
        self._metrics = metrics
        self.on_batch: Callable[[int, int], None] = lambda done, total: None
        self._size = config.eval.batch or config.train.batch
        repeats = config.execution.deterministic
        self._evaluator = Evaluator(task.forward, ctx, deterministic=repeats)
        most = config.decode.max_new_tokens or config.data.target_length or config.data.length
        decode = replace(config.decode, max_new_tokens=most)
        self._generator = Generator(decode, ctx, end=task.end, batch=self._size, deterministic=repeats)
        self.batches = functools.cache(self._plan)  # A run evaluates the same portions again and again.

    def check(self, split: Split) -> None:
        require(
            not self._metrics or split.dataset.references,
            "Running text has no predictions to give a metric. Leave `metrics` out, or use labelled data.",
        )

    def compile(self, model: Any, split: Split) -> None:
        batches = self.batches(split)
        self._evaluator(model, [batches.empty(shape) for shape in batches.shapes])
        if self._writes(split.dataset):
            self._generator.compile(_writer(model), split.dataset.prompts)

    def scores(self, model: Any, split: Split) -> dict[str, Any]:
        return self.measure(model, split)[1]().scores

    def measure(self, model: Any, split: Split) -> tuple[float, Callable[[], Scored]]:
        """Does the devices' part, which gives the loss. The function does the rest, on any thread."""
        dataset = split.dataset
        evaluation = self._evaluate(model, split)
        outputs = self.write(model, dataset.prompts) if self._writes(dataset) else evaluation.outputs
        return evaluation.figures["loss"], functools.partial(self._score, dataset, evaluation, outputs)

    def predictions(self, model: Any, split: Split) -> list[Prediction]:
        dataset = split.dataset
        outputs = (
            self.write(model, dataset.prompts) if dataset.prompts else self._evaluate(model, split).outputs
        )
        return self._task.predictions(dataset, outputs)

    def write(self, model: Any, prompts: Sequence[Sequence[int]]) -> list[list[int]]:
        return self._generator(_writer(model), prompts, on_batch=self.on_batch)

    def _score(self, dataset: Dataset, evaluation: Evaluation, outputs: Any) -> Scored:
        task = self._task
        scores = evaluation.figures | task.scores(dataset, evaluation)
        del scores["fill"]
        # Labels and spans come with the loss. Texts cost more, and are written only when they are needed.
        predicts = self._writes(dataset) or (dataset.references and not dataset.prompts)
        predictions = task.predictions(dataset, outputs) if predicts else []
        predicted = [each["prediction"] for each in predictions]
        if task.scores_writing(dataset):
            scores |= task.written_scores(dataset, predictions)
        samples = [
            {
                "input": task.input_of(dataset, n),
                "prediction": _text(each),
                "target": _text(dataset.references[n]),
            }
            for n, each in enumerate(predicted[:_SAMPLES])
        ]
        scores |= {
            name: float(metric(predicted, dataset.references)) for name, metric in self._metrics.items()
        }
        return Scored(scores, samples)

    def _writes(self, dataset: Dataset) -> bool:
        return self._task.scores_writing(dataset) or bool(self._metrics and dataset.prompts)

    def _plan(self, split: Split) -> Batches:
        return split.batches(self._config, self._layout, size=self._size, total=split.sampled, seed=EVAL_SEED)

    def _evaluate(self, model: Any, split: Split) -> Evaluation:
        return self._evaluator(model, self.batches(split), on_batch=self.on_batch)


def _text(value: Any) -> str:
    return " | ".join(map(str, value)) if isinstance(value, list) else str(value)


def _writer(model: Any) -> Any:
    return model.body if isinstance(model, Headed) else model
