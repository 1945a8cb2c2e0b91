"""A step without its data: every example has the full length, and the vocabulary is the size's usual one."""

import math
from dataclasses import dataclass, replace

import jax
import numpy as np

from meshloom.config.run_config import RunConfig
from meshloom.data.batches import Microbatches, map_arrays
from meshloom.data.groups import Grouped
from meshloom.jobs.exact import with_exact_execution, with_groups
from meshloom.jobs.job import TrainStep
from meshloom.jobs.setup import make_context, open_features, with_dtype
from meshloom.jobs.weights import make_blueprint
from meshloom.mesh.local import local_shards
from meshloom.models.registry import family_of
from meshloom.nn.inputs import Tokens
from meshloom.tasks.registry import TASKS
from meshloom.tokenization.loading import load_tokenizer


@dataclass(frozen=True, kw_only=True, eq=False)
class Sketch(TrainStep):
    rows: int
    """Of the whole batch."""


def sketch(config: RunConfig) -> Sketch:
    features = open_features(config)
    layout = features.layout
    config = with_exact_execution(config)
    config = with_dtype(_with_usual_labels(_with_usual_vocabulary(config)))
    objective = TASKS[config.recipe].objective(config.task, config.model)

    row = features.blank_row()
    train = config.train
    rows = max(train.batch_tokens // sum(token_widths(row)), 1) if train.batch_tokens else train.batch
    rows *= features.usual_parts
    config = with_groups(config, layout, rows=rows, tokens=rows * sum(token_widths(row)))
    microbatches = min(config.execution.microbatches, rows)
    groups = config.train.groups
    parts = (groups or microbatches) * layout.batch_shards
    local_rows = math.ceil(rows / parts) * len(local_shards(layout))
    batch = Microbatches(map_arrays(lambda x: np.broadcast_to(x, (microbatches, local_rows, *x.shape)), row))
    return Sketch(
        config=config,
        ctx=make_context(config, layout),
        loss=objective.loss,
        blueprint=make_blueprint(config, objective.head, config.execution.layout, steps=train.steps or 1),
        batches=[Grouped(groups, lambda _: batch) if groups else batch],
        rows=rows,
    )


def token_widths(batch: object) -> list[int]:
    """Of a batch's rows of tokens: one, or the source's and the target's."""
    parts = jax.tree.leaves(batch, is_leaf=lambda part: isinstance(part, Tokens))
    return [part.ids.shape[-1] for part in parts if isinstance(part, Tokens)]


def _with_usual_vocabulary(config: RunConfig) -> RunConfig:
    data = config.data
    vocab = family_of(config.model).released_vocabs.get(data.vocab_size, data.vocab_size)
    if data.tokenizer:
        vocab = load_tokenizer(data.tokenizer, lowercase=data.lowercase).size
    return replace(config, model=replace(config.model, vocab=config.model.vocab or vocab))


def _with_usual_labels(config: RunConfig) -> RunConfig:
    task = config.task
    if not hasattr(task, "labels") or task.labels:
        return config
    labels = ("score",) if getattr(task, "regression", False) else ("no", "yes")
    return replace(config, task=replace(task, labels=labels))
