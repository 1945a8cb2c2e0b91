"""A model's scores and predictions on some data, for a run's evaluations and for a loaded model alike."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from meshloom.data.batches import Batches, StepsByExamples
from meshloom.decode.generator import Generator
from meshloom.decode.strategy import choose_strategy
from meshloom.errors import require
from meshloom.jobs.setup import Setup
from meshloom.jobs.splits import EVAL_SEED, Split
from meshloom.models.config import Model
from meshloom.tasks.task import Dataset, Prediction
from meshloom.training.evaluation import Evaluation, Evaluator

UserMetric = Callable[[Sequence[Any], Sequence[Any]], float]
"""Takes the predictions and the right answers, in the order of the data."""

_SAMPLES = 5


class Scored(NamedTuple):
    scores: dict[str, Any]
    samples: list[dict[str, str]]
    """A few predictions, each with its input and its target."""


class Scorer:
    def __init__(
        self,
        setup: Setup,
        metrics: Mapping[str, UserMetric] | None = None,
        *,
        generation_settings: Callable[[], Mapping[str, Any]] = dict,
        min_batch_tokens: int = 0,
    ) -> None:
        """`generation_settings` gives the model's own, and is called only if it is to generate.

        Batches of short examples are made larger, to have `min_batch_tokens` on each shard.
        """
        config = setup.config
        self.on_batch: Callable[[int, int], None] = lambda done, total: None
        self.batches = functools.cache(self._batches)  # A run evaluates the same splits again and again.
        self._setup = setup
        self._metrics = metrics or {}
        self._generation_settings = generation_settings
        self._batch = config.eval.batch or config.train.batch
        self._min_batch_tokens = min_batch_tokens * setup.ctx.layout.batch_shards
        self._evaluator = Evaluator(setup.objective, setup.ctx, deterministic=config.execution.deterministic)

    def check(self, split: Split) -> None:
        require(
            not self._metrics or split.dataset.references,
            "Running text has no predictions to give a metric. Leave `metrics` out, or use labelled data.",
        )
        if self._generates(split.dataset):
            self.check_prompts(split.dataset.prompts)

    def compile(self, model: Model, split: Split) -> None:
        self._evaluator(model, self.batches(split).blanks())
        if self._generates(split.dataset):
            self._generator.compile(model, split.dataset.prompts)

    def scores(self, model: Model, split: Split) -> dict[str, Any]:
        _, finish = self.start(model, split)
        return finish().scores

    def start(self, model: Model, split: Split) -> tuple[float, Callable[[], Scored]]:
        """Does the devices' part, which gives the loss. The function does the rest, on any thread."""
        dataset = split.dataset
        evaluation = self._evaluate(model, split)
        outputs = self.generate(model, dataset.prompts) if self._generates(dataset) else evaluation.outputs
        return evaluation.figures["loss"], functools.partial(self._finish, dataset, evaluation, outputs)

    def predictions(self, model: Model, split: Split) -> list[Prediction]:
        dataset = split.dataset
        outputs = (
            self.generate(model, dataset.prompts) if dataset.prompts else self._evaluate(model, split).outputs
        )
        return self._setup.scores.predictions(dataset, outputs)

    def generate(self, model: Model, prompts: Sequence[Sequence[int]]) -> list[list[int]]:
        return self._generator(model, prompts, on_batch=self.on_batch)

    def _finish(self, dataset: Dataset, evaluation: Evaluation, outputs: Any) -> Scored:
        setup = self._setup
        scores = evaluation.figures | setup.scores.compute(dataset, evaluation)
        del scores["fill"]
        # Labels and spans come with the loss. Texts cost more, and are generated only when they are needed.
        has_predictions = self._generates(dataset) or (dataset.references and not dataset.prompts)
        predictions = setup.scores.predictions(dataset, outputs) if has_predictions else []
        if setup.generation and setup.generation.is_scored(dataset):
            scores |= setup.generation.scores(dataset, predictions)
        predicted = [each["prediction"] for each in predictions]
        for name, metric in self._metrics.items():
            scores[name] = float(metric(predicted, dataset.references))
        samples = [
            {
                "input": setup.scores.input_text(dataset, number),
                "prediction": _as_text(prediction),
                "target": _as_text(dataset.references[number]),
            }
            for number, prediction in enumerate(predicted[:_SAMPLES])
        ]
        return Scored(scores, samples)

    def check_prompts(self, prompts: Sequence[Sequence[int]]) -> None:
        if prompts:
            self._generator.check(prompts)

    def _generates(self, dataset: Dataset) -> bool:
        generation = self._setup.generation
        return generation is not None and (
            generation.is_scored(dataset) or bool(self._metrics and dataset.prompts)
        )

    @functools.cached_property
    def _generator(self) -> Generator:
        setup = self._setup
        config = setup.config
        assert setup.generation is not None
        strategy = choose_strategy(
            config.decode,
            self._generation_settings(),
            config.model,
            source=config.init or "the model",
            stop_ids=setup.generation.stop_ids,
            target_length=config.data.target_length or config.data.length,
        )
        return Generator(
            strategy,
            config.model,
            setup.tokenizer,
            setup.ctx,
            seed=config.decode.seed,
            batch=self._batch,
            deterministic=config.execution.deterministic,
        )

    def _batches(self, split: Split) -> Batches:
        examples = split.dataset.examples
        tokens = self._min_batch_tokens
        longest = examples.capacity[: examples.sequences].sum()
        if max(self._batch * split.mean_lengths.sum(), longest) >= tokens:
            return split.batches(self._setup, StepsByExamples(self._batch, split.sampled), seed=EVAL_SEED)
        steps = split.steps_by_tokens(tokens, seed=EVAL_SEED, steps=None, total=split.sampled)
        return split.batches(self._setup, steps, seed=EVAL_SEED, round_shapes=True)

    def _evaluate(self, model: Model, split: Split) -> Evaluation:
        return self._evaluator(model, self.batches(split), on_batch=self.on_batch)


def _as_text(value: Any) -> str:
    return " | ".join(map(str, value)) if isinstance(value, list) else str(value)
