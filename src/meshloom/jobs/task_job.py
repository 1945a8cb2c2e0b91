"""A config made ready to run. Whatever can be wrong with one is found here, before anything is compiled."""

import functools
import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from meshloom import settings
from meshloom.config.periods import MAX_STEPS
from meshloom.config.run_config import RunConfig, by_name
from meshloom.data.batches import Batches
from meshloom.data.corpus import Corpus
from meshloom.errors import InputError, require, unknown
from meshloom.jobs import setup as fitting
from meshloom.jobs.export import write_export
from meshloom.jobs.job import Work
from meshloom.jobs.pretrained import PretrainedModel, lasting_name, open_model
from meshloom.jobs.scorer import Metric, Scorer
from meshloom.jobs.splits import Split
from meshloom.jobs.weights import Match, match
from meshloom.models.heads import Model
from meshloom.storage.paths import absolute, locate
from meshloom.tasks.labels import listing
from meshloom.tasks.preview import show
from meshloom.tasks.registry import TASKS
from meshloom.tasks.task import Raw
from meshloom.tasks.user_code import code_in
from meshloom.tokenization.loading import load_tokenizer
from meshloom.tokenization.tokenizer import Tokenizer
from meshloom.training.state import State

log = logging.getLogger(__name__)

_EXAMPLES_NAMED = 32
_EXAMPLES_SHOWN = 3
_MOST_EVALUATIONS = 20


class Job(Work):
    batches: Batches
    tokenizer: Tokenizer

    def __init__(
        self,
        config: RunConfig,
        *,
        tokenizer: Tokenizer | None = None,
        resuming: bool = False,
        metrics: Mapping[str, Metric] | None = None,
    ) -> None:
        """`tokenizer` is that of a run that goes on. When `resuming`, the `--init` model may be gone."""
        self.config = config
        kind = TASKS[config.recipe]
        self.layout = fitting.open_layout(config)
        origin = None if resuming else self._origin
        raw, held_out = kind.open_job(config.task, config.data, config.held_out, cache=self.cache)

        self.tokenizer = _choose_tokenizer(config, raw, tokenizer or (origin.tokenizer if origin else None))
        config = fitting.with_vocabulary_and_dtype(config, tokenizer=self.tokenizer)
        self.task = config.make_task(self.tokenizer).settled(raw, origin.head if origin else None)
        self.data = Split.of(self.task.for_training(), raw, use="Training", first=config.data.max_examples)
        self.held_out = {
            name: Split.of(self.task, each, use=f"Evaluating ({name})", sample=config.eval.max_examples)
            for name, each in held_out.items()
        }
        self.batches = self._training_batches()
        self.steps = len(self.batches)
        self.config = config = self._resolved(config, own_scores=list(metrics or {}))

        self.loss = self.task.loss
        self.ctx = fitting.make_context(config, self.layout)
        self.scorer = Scorer(self.task, config, self.ctx, metrics or {})
        for split in self.held_out.values():
            self.scorer.check(split)
        self.blueprint = fitting.blueprint(config, self.task.head, self.layout, steps=self.steps)
        self.fingerprints = {"data": self.data.dataset.fingerprint, "tokenizer": self.tokenizer.fingerprint}

    def introduce(self) -> None:
        if len(labels := self.task.head.labels) > 1:
            log.info("Labels: %s.", listing(labels))
        log.info("The first examples, with what carries loss in braces:")
        for line in show(self.task, self.data.dataset, count=min(_EXAMPLES_SHOWN, self.data.first)):
            log.info("  %s", line)
        _ = self._match

    def initial_state(self) -> State:
        given = self._match.read(self.layout) if self._match else {}
        return self.blueprint.create(seed=self.config.train.seed, given=given)

    @property
    def rows(self) -> int:
        """The most that any of the first steps fills."""
        return max(self.batches.plan(step)[1].rows for step in range(min(self.steps, 64)))

    def usual_batches(self) -> list[Any]:
        return [self.batches.empty(shape) for shape in self.batches.shapes]

    def flops(self, metrics: Mapping[str, Any]) -> float:
        return self.task.flops(metrics)

    def running(self, row: Mapping[str, Any], previous: Mapping[str, Any]) -> dict[str, Any]:
        return self.task.running(row, previous)

    def examples_of(self, step: int) -> str:
        picks, _ = self.batches.plan(step - 1)
        named = ", ".join(map(str, picks.index[:_EXAMPLES_NAMED])) + ", ..." * (len(picks) > _EXAMPLES_NAMED)
        return f"{named} (counted from 0, in epoch {picks.epoch[0] + 1})"

    def export(self, model: Model, out: Path) -> None:
        config = self.config
        chosen = settings.keys(self.config)
        write_export(model, config.model, self.task.head, self.tokenizer, chosen, layout=self.layout, out=out)

    @functools.cached_property
    def _origin(self) -> PretrainedModel | None:
        if not self.config.init:
            return None
        origin = open_model(self.config.init, cache=self.config.cache)
        architecture = self.config.model.architecture
        require(
            origin.model.architecture == architecture,
            f"{origin.name} is a {origin.model.architecture}, but model.architecture is {architecture}.",
        )
        return origin

    @functools.cached_property
    def _match(self) -> Match | None:
        if self._origin is None:
            return None
        like = self.abstract_state().model
        fresh = getattr(self.task.config, "fresh_head", False)
        return match(self._origin, like, self.task.head, fresh_head=fresh, complete=False)

    def _training_batches(self) -> Batches:
        train = self.config.train
        in_epochs = math.ceil(round((train.epochs or 0) * self.data.first, 6))
        total = train.steps * train.batch if train.steps else in_epochs
        require(
            0 < total <= MAX_STEPS * train.batch,
            f"train.epochs is {train.epochs}, which gives no step or more than {MAX_STEPS:,}.",
        )
        if train.batch_tokens is None:
            return self.data.batches(self.config, self.layout, size=train.batch, total=total, seed=train.seed)
        steps = self.data.by_tokens(
            train.batch_tokens,
            sides=self.task.sides,
            seed=train.seed,
            steps=train.steps,
            total=in_epochs or None,
        )
        size = steps.size
        return self.data.batches(
            self.config, self.layout, size=size, total=size * len(steps), seed=train.seed, steps=steps
        )

    def _resolved(self, config: RunConfig, *, own_scores: list[str]) -> RunConfig:
        """Fill in what was left to the data or the working folder."""
        require(
            config.execution.profiled.start <= self.steps,
            f"execution.profile is {config.execution.profile}, but the run has {self.steps} steps.",
        )
        every = config.eval.every
        epoch = self.data.first / self.batches.size
        if every == "auto":
            every = math.ceil(epoch * math.ceil(self.steps / math.ceil(epoch) / _MOST_EVALUATIONS))
        tokenizer = config.data.tokenizer
        if tokenizer is not None and locate(tokenizer).exists():
            tokenizer = absolute(tokenizer)
        held_out, targets = (
            tuple(f"{name}={absolute(path)}" for name, paths in by_name(entries).items() for path in paths)
            for entries in (config.eval.data, config.eval.target_data)
        )
        paths, target_paths = (
            tuple(map(absolute, each)) for each in (config.data.paths, config.data.target_paths)
        )
        # In steps, so that making the run longer does not bring the warm-up back.
        warmup = config.optimizer.warmup_steps(self.steps)
        return replace(
            config,
            data=replace(self.task.data, paths=paths, target_paths=target_paths, tokenizer=tokenizer),
            task=self.task.config,
            optimizer=replace(config.optimizer.with_defaults(), warmup=warmup),
            eval=replace(config.eval, data=held_out, target_data=targets, every=every),
            checkpoint=replace(
                config.checkpoint,
                best=_best_by(config, [*self.task.score_names, *own_scores], list(self.held_out)),
            ),
            init=config.init and lasting_name(config.init),
        )


def _choose_tokenizer(config: RunConfig, raw: Raw, own: Tokenizer | None) -> Tokenizer:
    """The weights' `own`, which any that the config names must equal; else the named one, or a new one."""
    kind = TASKS[config.recipe]
    data = config.data
    adapt = functools.partial(kind.adapt, config=config.task)
    if data.tokenizer is None:
        prepared = isinstance(raw, Corpus) and raw.is_prepared
        require(
            own or prepared or not config.init,
            f"{config.init} has no tokenizer. Name its own with --tokenizer.",
        )
        return adapt(own or kind.new_tokenizer(raw, data, config.task))
    try:
        named = adapt(load_tokenizer(data.tokenizer, lowercase=data.lowercase))
    except InputError as error:
        if own is None:
            raise
        log.warning("Using the copy in %s, because of this: %s", own.name, error)
        return adapt(own)
    if own and named.fingerprint != adapt(own).fingerprint:
        raise InputError(
            f"The tokenizer has changed: {named.name} is not the one that the weights were trained with. "
            f"That one is in {own.name}, so name that, or none."
        )
    return named


def _best_by(config: RunConfig, scores: list[str], datasets: list[str]) -> str | None:
    best = scores[0] if config.checkpoint.best == "auto" else config.checkpoint.best
    known = [*scores, *(f"{dataset}/{name}" for dataset in datasets for name in scores)]
    is_open = any(
        key.endswith("metrics") for key in code_in(settings.keys(config))
    )  # Functions name their own.
    if best is not None and best.removeprefix("-") not in known and not is_open:
        raise unknown("checkpoint.best", str(best), known)
    if (target := config.eval.target) and target[0].removeprefix("-") not in known and not is_open:
        raise unknown("score in eval.stop_at", target[0], known)
    require(datasets or not target, "eval.stop_at needs data to score. Add --eval-data.")
    require(
        (best and datasets) or not (config.eval.patience or config.checkpoint.export == "best"),
        "Stopping early and exporting the best checkpoint need --eval-data, and a score in checkpoint.best.",
    )
    return best
