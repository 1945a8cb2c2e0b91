"""From a config to a job that is ready to run. Any fault is found here, before anything is compiled."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from meshloom.config.periods import MAX_STEPS
from meshloom.config.run_config import RunConfig
from meshloom.config.sections import by_name
from meshloom.data.batches import Batches, Steps, StepsByExamples
from meshloom.data.groups import NOMINAL_STEPS
from meshloom.errors import require
from meshloom.jobs.batching import batches_of, groups_of, steps_by_tokens
from meshloom.jobs.best_score import MAX_EVALUATIONS, with_best_score
from meshloom.jobs.built_in_job import TaskJob, open_init
from meshloom.jobs.exact import with_exact_execution, with_groups
from meshloom.jobs.inherited import with_inherited
from meshloom.jobs.job import Job
from meshloom.jobs.lora.job import LoraJob
from meshloom.jobs.lora.start import with_lora_decided
from meshloom.jobs.own.job import own_job
from meshloom.jobs.pretrained import lasting_name
from meshloom.jobs.samples.data import with_sample_data
from meshloom.jobs.setup import Setup, open_features, set_up
from meshloom.jobs.splits import Split, hold_out, make_split
from meshloom.jobs.weights import make_blueprint
from meshloom.mesh.exact.replicas import Replicas
from meshloom.mesh.layout import Layout
from meshloom.pretrained.kept_files import KeptFiles
from meshloom.storage.paths import absolute, absolute_if_there
from meshloom.tokenization.tokenizer import Tokenizer

__all__ = ["TaskJob", "open_job", "task_job"]


def open_job(
    config: RunConfig,
    *,
    run_tokenizer: Tokenizer | None = None,
    run_files: KeptFiles | None = None,
    resuming: bool = False,
    metric_names: Collection[str] = (),
) -> Job:
    if config.is_own:
        require(not metric_names, "A model of your own has no predictions. Return an ml.Mean from its loss.")
        return own_job(config)
    config = with_sample_data(config)
    return task_job(
        config, run_tokenizer=run_tokenizer, run_files=run_files, resuming=resuming, metric_names=metric_names
    )


def task_job(
    config: RunConfig,
    *,
    run_tokenizer: Tokenizer | None = None,
    run_files: KeptFiles | None = None,
    resuming: bool = False,
    metric_names: Collection[str] = (),
) -> TaskJob:
    """The whole set-up of a run. When `resuming`, the `--init` model may be gone, and is not opened."""
    config = with_exact_execution(config)
    features = open_features(config)
    pretrained = None if resuming else open_init(config)
    if (inherited := with_inherited(config, features, pretrained)) is not config:
        config = inherited
        features = open_features(config)
    records = features.read(config.data, "train")
    held_out_records = features.read_held_out(config.held_out)
    setup = set_up(
        config, features, pretrained, records, training=True, run_tokenizer=run_tokenizer, run_files=run_files
    )

    held_out = {}
    if config.eval.fraction:
        make_train, held_out["eval"] = hold_out(setup, records, config)
        train = make_train()
    else:
        train = make_split(setup, records, "train", limit=config.data.max_examples)
    held_out |= {
        name: make_split(setup, each, "eval", name=name, sample=config.eval.max_examples)
        for name, each in held_out_records.items()
    }
    layout = config.execution.layout
    setup, batches = _training_batches(setup, train, layout)

    config = _with_absolute_paths(setup.config)
    config = _with_schedule(config, batches, train)
    usual = [setup.scores.usual_name(split.dataset) for split in held_out.values()]
    config = with_best_score(
        config, [*dict.fromkeys([*usual, *setup.scores.names]), *metric_names], list(held_out)
    )
    if config.lora.rank:
        config = with_lora_decided(config, setup, pretrained, is_new=run_tokenizer is None)
    fingerprints = {"data": train.dataset.fingerprint, "tokenizer": setup.tokenizer.fingerprint}
    if config.eval.fraction:
        fingerprints["held_out_of"] = held_out["eval"].source
    return (LoraJob if config.lora.rank else TaskJob)(
        config=config,
        ctx=setup.ctx,
        loss=setup.objective.loss,
        blueprint=make_blueprint(config, setup.objective.head, layout, steps=len(batches)),
        batches=batches,
        steps=len(batches),
        fingerprints=fingerprints,
        tokenizer=setup.tokenizer,
        held_out=held_out,
        setup=setup,
        train=train,
        pretrained=pretrained,
        kept_files=setup.features.kept_files,
        init_commit=pretrained.commit if pretrained else None,
    )


def _training_batches(setup: Setup, train: Split, layout: Layout) -> tuple[Setup, Batches]:
    """With the set-up, in which an exact run's groups are then decided."""
    steps = _training_steps(setup.config, train)
    if not setup.config.train.exact:
        return setup, batches_of(train, setup, steps, seed=setup.config.train.seed, training=True)
    size = steps.lasting(NOMINAL_STEPS).size
    examples = train.dataset.examples
    tokens = size * train.mean_lengths
    packed_rows = math.ceil((tokens / examples.capacity[: examples.sequences]).max())
    config = with_groups(setup.config, layout, rows=packed_rows, tokens=tokens.sum())
    setup = replace(setup, config=config)
    return setup, groups_of(train, setup, steps, count=config.train.groups or 1, replicas=Replicas(layout))


def _training_steps(config: RunConfig, split: Split) -> Steps:
    train = config.train
    examples_in_epochs = math.ceil(round((train.epochs or 0) * split.size, 6))
    total = train.steps * train.batch if train.steps else examples_in_epochs
    require(
        0 < total <= MAX_STEPS * train.batch,
        f"train.epochs is {train.epochs}, which gives no step or more than {MAX_STEPS:,}.",
    )
    if train.batch_tokens is None:
        return StepsByExamples(train.batch, total)
    return steps_by_tokens(
        split, train.batch_tokens, seed=train.seed, steps=train.steps, total=examples_in_epochs or None
    )


def _with_absolute_paths(config: RunConfig) -> RunConfig:
    """So that the run can be resumed from any working folder."""

    def of_datasets(entries: Sequence[str]) -> tuple[str, ...]:
        return tuple(f"{name}={absolute(path)}" for name, paths in by_name(entries).items() for path in paths)

    data = config.data
    data = replace(
        data, paths=tuple(map(absolute, data.paths)), target_paths=tuple(map(absolute, data.target_paths))
    )
    if data.tokenizer is not None:
        data = replace(data, tokenizer=absolute_if_there(data.tokenizer))
    if reference := getattr(config.task, "reference", None):
        config = config.override({"task.reference": lasting_name(reference)})
    return replace(
        config,
        data=data,
        eval=replace(
            config.eval, data=of_datasets(config.eval.data), target_data=of_datasets(config.eval.target_data)
        ),
        init=config.init and lasting_name(config.init),
    )


def _with_schedule(config: RunConfig, batches: Batches, train: Split) -> RunConfig:
    """With what depends on the run's length in steps."""
    steps = len(batches)
    require(
        config.execution.profiled.start <= steps,
        f"execution.profile is {config.execution.profile}, but the run has {steps} steps.",
    )
    every = config.eval.every
    if every == "auto":
        steps_per_epoch = train.size / batches.steps.size
        epochs_between = math.ceil(steps / math.ceil(steps_per_epoch) / MAX_EVALUATIONS)
        every = math.ceil(steps_per_epoch * epochs_between)
    return replace(config, optimizer=config.optimizer.resolved(steps), eval=replace(config.eval, every=every))
