"""A model's scores and predictions on some data, for a run's evaluations and for a loaded model alike."""

import functools
import inspect
import logging
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from meshloom.data.batches import Batches, StepsByExamples
from meshloom.decode.generator import Generator
from meshloom.decode.strategy import choose_strategy
from meshloom.errors import InputError, NotFiniteError, require
from meshloom.jobs.batching import batches_of, steps_by_tokens
from meshloom.jobs.setup import Setup
from meshloom.jobs.splits import EVAL_SEED, Split
from meshloom.models.config import Model
from meshloom.settings import flatten
from meshloom.tasks.features import Dataset
from meshloom.tasks.lm.causal import log_probs_forward
from meshloom.tasks.shared.sequences import Sequences
from meshloom.tasks.task import Prediction
from meshloom.training.evaluation import Evaluation, Evaluator

log = logging.getLogger(__name__)

UserMetric = Callable[[Sequence[Any], Sequence[Any]], float | Mapping[str, float]]
"""Takes the predictions and the right answers, in the order of the data."""

_SAMPLES = 5


class Scored(NamedTuple):
    scores: dict[str, Any]
    samples: list[dict[str, str]]
    """A few predictions, each with its input and its target."""
    mistakes: Sequence[dict[str, Any]] = ()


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
        self.metrics = metrics or {}
        # A run evaluates the same splits again and again.
        self._known_batches = weakref.WeakKeyDictionary[Split, Batches]()
        self._setup = setup
        self._generation_settings = generation_settings
        self._batch = config.eval.batch or config.train.batch
        self._min_batch_tokens = min_batch_tokens * setup.ctx.layout.batch_shards
        self._evaluator = Evaluator(setup.objective, setup.ctx, deterministic=config.execution.deterministic)
        self._log_probs = Evaluator(
            log_probs_forward, setup.ctx, deterministic=config.execution.deterministic
        )

    def batches(self, split: Split) -> Batches:
        if split not in self._known_batches:
            self._known_batches[split] = self._batches(split)
        return self._known_batches[split]

    def check(self, split: Split) -> None:
        for name, metric in self.metrics.items():
            require(
                callable(metric),
                f"The metric {name!r} must be a function of the predictions and the answers.",
            )
        require(
            not self.metrics or split.dataset.references,
            "Running text and rankings have no predictions to give a metric. Leave `metrics` out.",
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
        condense = functools.partial(self._setup.scores.condensed, dataset)
        evaluation = self._evaluator(model, self.batches(split), on_batch=self.on_batch, condense=condense)
        evaluation.figures["loss"] = self._setup.scores.loss(dataset, evaluation)
        outputs = self.generate(model, dataset.prompts) if self._generates(dataset) else evaluation.outputs
        return evaluation.figures["loss"], functools.partial(self._finish, dataset, evaluation, outputs)

    def predictions(self, model: Model, dataset: Dataset, *, first_number: int = 0) -> list[Prediction]:
        outputs: Any = np.zeros(0)
        if dataset.prompts:
            outputs = self._generator(
                model, dataset.prompts, on_batch=self.on_batch, first_number=first_number
            )
        elif size := len(dataset.examples):
            batches = self._batches(Split(dataset, size, size), round_shapes=True)
            outputs = self._evaluator(model, batches, on_batch=self.on_batch).outputs
        return self._setup.scores.predictions(dataset, outputs)

    def generate(self, model: Model, prompts: Sequence[Sequence[int]]) -> list[list[int]]:
        return self._generator(model, prompts, on_batch=self.on_batch)

    def stream(self, model: Model, prompt: Sequence[int], *, number: int) -> Iterator[list[int]]:
        return self._generator.stream(model, prompt, number=number)

    def log_probs(self, model: Model, examples: Sequences) -> list[float]:
        """Of each example's labels together."""
        if not len(examples.labels):
            return [0.0] * len(examples)
        split = Split(Dataset(examples, examples.fingerprint, ""), len(examples), len(examples))
        outputs = self._log_probs(
            model, self._batches(split, round_shapes=True), on_batch=self.on_batch
        ).outputs
        return [float(each.sum(dtype=np.float64)) for each in examples.by_example(outputs)]

    def _finish(self, dataset: Dataset, evaluation: Evaluation, outputs: Any) -> Scored:
        setup = self._setup
        scores = evaluation.figures | setup.scores.compute(dataset, evaluation)
        del scores["fill"]
        for name, score in scores.items():
            if isinstance(score, float) and math.isinf(score):  # As the perplexity of a huge loss is.
                raise NotFiniteError(name)
        predicted: Sequence[Any] = []
        if setup.generation and setup.generation.is_scored(dataset):
            predictions = setup.scores.predictions(dataset, outputs)
            scores |= setup.generation.scores(dataset, predictions)
            predicted = [each["prediction"] for each in predictions]
        # Labels and spans come with the loss. Texts cost more, and are generated only when they are needed.
        elif self._generates(dataset) or (dataset.references and not dataset.prompts):
            predicted = setup.scores.predicted(dataset, outputs)
        for name, metric in self.metrics.items():
            scores |= _user_scores(name, metric, list(predicted), list(dataset.references))
        samples = [
            {
                "input": setup.scores.input_text(dataset, number),
                "prediction": _as_text(prediction),
                "target": _as_text(dataset.references[number]),
            }
            for number, prediction in enumerate(predicted[:_SAMPLES])
        ]
        return Scored(scores, samples, setup.scores.mistakes(dataset, outputs))

    def check_prompts(self, prompts: Sequence[Sequence[int]]) -> None:
        if prompts:
            self._generator.check(prompts)

    def _generates(self, dataset: Dataset) -> bool:
        generation = self._setup.generation
        return generation is not None and (
            generation.is_scored(dataset) or bool(self.metrics and dataset.prompts)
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
            default_new_tokens=setup.generation.default_new_tokens,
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

    def _batches(self, split: Split, *, round_shapes: bool = False) -> Batches:
        examples = split.dataset.examples
        tokens = self._min_batch_tokens
        longest = examples.capacity[: examples.sequences].sum()
        if max(self._batch * split.mean_lengths.sum(), longest) >= tokens:
            by_examples = StepsByExamples(self._batch, split.sampled)
            is_rounded = round_shapes and self._setup.config.execution.packing
            return batches_of(split, self._setup, by_examples, seed=EVAL_SEED, round_shapes=is_rounded)
        steps = steps_by_tokens(split, tokens, seed=EVAL_SEED, steps=None, total=split.sampled)
        return batches_of(split, self._setup, steps, seed=EVAL_SEED, round_shapes=True)


def warn_if_trivial(name: str, scores: Mapping[str, Any]) -> None:
    baseline = scores.get("baseline_accuracy")
    if baseline is not None and scores["accuracy"] <= baseline + 1e-9 and baseline < 1:
        log.warning(
            "On %s, the accuracy of %.4f is no better than always answering the commonest label, which gets "
            "%.4f. Go by macro_f1 and the figures for each class. For rare classes, try "
            "--set task.class_weights=balanced.",
            name,
            scores["accuracy"],
            baseline,
        )


def _user_scores(
    name: str, metric: UserMetric, predicted: list[Any], references: list[Any]
) -> dict[str, float]:
    """A dict gives a score for each of its numbers, named NAME_KEY, or NAME if that is the key."""
    try:
        inspect.signature(metric).bind(predicted, references)
    except TypeError as error:
        raise InputError(
            f"The metric {name!r} must take the predictions and the answers ({error})."
        ) from None
    except ValueError:  # A built-in function may not say what it takes.
        pass
    result = metric(predicted, references)
    values = flatten(result) if isinstance(result, Mapping) else {name: result}
    try:
        return {key if key == name else f"{name}_{key}": float(value) for key, value in values.items()}
    except (TypeError, ValueError):
        raise InputError(
            f"The metric {name!r} gave {result!r:.80}. Return a number, or a dict of numbers."
        ) from None


def _as_text(value: Any) -> str:
    return " | ".join(map(str, value)) if isinstance(value, list) else str(value)
