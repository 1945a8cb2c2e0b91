"""A job that trains one of our families on one of our tasks."""

import functools
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from meshloom.config.run_config import RunConfig
from meshloom.data.batches import Batches
from meshloom.errors import require
from meshloom.jobs.inherited import name_differences
from meshloom.jobs.job import Job
from meshloom.jobs.pretrained import Adapted, exported_settings, open_pretrained, with_adapter
from meshloom.jobs.reference import (
    fill_reference,
    keep_reference,
    load_reference,
    open_reference,
    reference_checksum,
    require_same_reference,
)
from meshloom.jobs.setup import Setup
from meshloom.jobs.splits import Split
from meshloom.jobs.weights import PretrainedWeights, find_weights
from meshloom.mesh import processes
from meshloom.mesh.param import EXPERT, Param, named_params
from meshloom.models.config import Model
from meshloom.pretrained.export import write_folder
from meshloom.pretrained.folder import PretrainedModel
from meshloom.rundir.directory import RunDirectory
from meshloom.storage.hub import at_commit
from meshloom.tasks.registry import TASKS
from meshloom.tasks.shared.labels import listing
from meshloom.tasks.shared.preview import preview
from meshloom.training.state import State

log = logging.getLogger(__name__)

_EXAMPLES_NAMED = 32
_EXAMPLES_SHOWN = 3
_MICROBATCH_TOKENS = 8192
_REFERENCE_STEPS = 16


@dataclass(frozen=True, kw_only=True, eq=False)
class TaskJob(Job):
    batches: Batches
    held_out: Mapping[str, Split]
    setup: Setup
    train: Split
    pretrained: PretrainedModel | None

    def usual_batches(self) -> list[Any]:
        return self.batches.blanks()

    def introduce(self) -> None:
        setup = self.setup
        if len(setup.objective.head.labels) > 1:
            log.info("Labels: %s.", listing(setup.objective.head.labels))
        log.info("The first examples, with what carries loss in braces:")
        count = min(_EXAMPLES_SHOWN, self.train.size)
        for line in preview(setup.features, self.train.dataset, setup.tokenizer, count=count):
            log.info("  %s", line)
        name_differences(self.config, self.pretrained)
        if not self.held_out:
            log.warning(
                "Nothing is held out, so this run will not be scored. Add --eval-fraction 0.1 or --eval-data."
            )
        if isinstance(self.pretrained, Adapted) and not self.config.lora.rank:
            log.warning(
                "The adapter of %s is merged, and all weights train. To train only it, add --lora %s.",
                self.pretrained.name,
                self.pretrained.adapter.config.get("r"),
            )
        self._suggest_microbatches()
        _ = self._pretrained_weights

    def prepare(self, directory: RunDirectory | None = None, *, steps: int | None = None) -> None:
        if not TASKS[self.config.recipe].has_reference:
            return
        _, taken = self.batches.steps.span(min(steps or self.steps, self.steps) - 1)
        # What a pair is packed with changes its last bits, so an exact run always takes the same blocks.
        block = _REFERENCE_STEPS * self.config.train.batch if self.config.train.exact else taken
        size = self.train.size
        spans = [(start, min(start + block, size)) for start in range(0, min(taken, size), block)]
        needed = {self.train: [self.batches.order.take(*span).index for span in spans]}
        if steps is None:
            needed |= {split: [np.arange(split.size)] for split in self.held_out.values()}
            self.fingerprints["reference"] = self._reference_checksum(directory)
        fill_reference(
            self.setup, needed, load=self._reference_model, run=directory.path if directory else None
        )

    def keep(self, directory: RunDirectory, state: State) -> None:
        if TASKS[self.config.recipe].has_reference:
            splits = [self.train, *self.held_out.values()]
            processes.on_leader(lambda: keep_reference(splits, directory.path))

    def initial_state(self) -> State:
        weights = self._pretrained_weights
        return self.blueprint.create(
            seed=self.config.train.seed, given=weights.load(self.layout) if weights else {}
        )

    def flops(self, metrics: Mapping[str, Any]) -> float:
        """Of the usual count, a third is the forward pass. The rest is only for what trains."""
        return self.setup.objective.flops(metrics) * (1 + 2 * self._backward_share) / 3

    def running(self, row: Mapping[str, Any], previous: Mapping[str, Any]) -> dict[str, Any]:
        return self.setup.scores.running(row, previous)

    def examples_of(self, step: int) -> str:
        selection = self.batches.order.take(*self.batches.steps.span(step - 1))
        named = ", ".join(map(str, selection.index[:_EXAMPLES_NAMED]))
        if len(selection) > _EXAMPLES_NAMED:
            named += ", ..."
        return f"{named} (counted from 0, in epoch {selection.epoch[0] + 1})"

    def export(self, model: Model, out: Path) -> None:
        write_folder(out, model, cache=self.config.cache, layout=self.layout, **self._described)

    def abstract_trainable(self) -> Any:
        state = self.abstract_state()
        return jax.eval_shape(state.frozen.trainable, state.model)

    def _suggest_microbatches(self) -> None:
        """Where an example is a list of texts, a small --batch does not show how large a step is."""
        if self.batches.examples.most_parts == 1 or self.config.train.exact:
            return
        tokens = self.train.mean_lengths[0] * self.batches.steps.size / self.layout.batch_shards
        needed = math.ceil(tokens / _MICROBATCH_TOKENS)
        if needed > 2 * self.config.execution.microbatches:
            log.warning(
                "A step has about %s tokens on each device. If memory runs out, add --microbatches %s, which "
                "does not change the run.",
                f"{tokens:,.0f}",
                needed,
            )

    def _reference_checksum(self, directory: RunDirectory | None) -> str:
        """The one that the run has recorded, if it has."""
        if directory is None or not directory.holds_run():
            return reference_checksum(self._reference)
        recorded = directory.description["fingerprints"]["reference"]
        if self.config.task.reference != directory.config.task.reference:
            require_same_reference(self._reference, recorded)
        return recorded

    def _reference_model(self) -> Model:
        require_same_reference(self._reference, self.fingerprints.get("reference"))
        if self.config.task.reference:
            return load_reference(self._reference, self.setup)
        return self.for_evaluation(self.initial_state().model)

    @functools.cached_property
    def _reference(self) -> PretrainedModel | None:
        return open_reference(self.config, init_commit=self.init_commit)

    @property
    def _described(self) -> dict[str, Any]:
        """What a folder says of the model."""
        return {
            "config": self.config.model,
            "head": self.setup.objective.head,
            "tokenizer": self.tokenizer,
            "settings": exported_settings(self.config, self.init_commit, self.fingerprints),
            "kept_files": self.kept_files,
        }

    @property
    def _backward_share(self) -> float:
        return self._trainable_share

    @functools.cached_property
    def _trainable_share(self) -> float:
        """Of the weights in the layers that a token goes through."""
        model = self.config.model

        def active(param: Param) -> float:
            share = model.active_experts / param.sizes[EXPERT] if EXPERT in param.dims else 1
            return param.value.size * share

        def in_layers(tree: Any) -> float:
            return sum(active(param) for path, param in named_params(tree).items() if ".blocks." in path)

        return in_layers(self.abstract_trainable()) / in_layers(self.abstract_state().model)

    @functools.cached_property
    def _pretrained_weights(self) -> PretrainedWeights | None:
        """Only a run that has no checkpoint yet needs them."""
        pretrained = self.pretrained
        if pretrained is None or self.init_commit not in (None, pretrained.commit):
            pretrained = open_init(self.config, commit=self.init_commit)
        if pretrained is None:
            return None
        fresh_head = getattr(self.config.task, "fresh_head", False)
        like = self.abstract_state().model
        return find_weights(
            pretrained,
            self.config.model,
            like,
            self.setup.objective.head,
            fresh_head=fresh_head,
            new_tokens=self.setup.features.adds_tokens,
            complete=False,
        )


def open_init(config: RunConfig, *, commit: str | None = None) -> PretrainedModel | None:
    if not config.init:
        return None
    pretrained = open_pretrained(at_commit(config.init, commit), cache=config.cache)
    theirs = pretrained.model.model_type
    ours = config.model.model_type
    require(theirs == ours, f"{pretrained.name} is a {theirs}, but model.architecture is {ours}.")
    return with_adapter(pretrained) if config.lora.rank else pretrained
