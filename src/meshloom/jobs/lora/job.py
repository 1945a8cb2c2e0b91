"""A job with LoRA. Its checkpoints hold only what trains, and the rest is read from the base."""

import functools
import logging
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from meshloom.errors import require
from meshloom.jobs.built_in_job import TaskJob
from meshloom.jobs.lora.factors import continuing, merged_weight, to_adapter
from meshloom.jobs.lora.start import continued_factors
from meshloom.jobs.lora.targets import Targets
from meshloom.jobs.pretrained import MOVED_BASE, Adapted, open_base
from meshloom.jobs.weights import PretrainedWeights
from meshloom.mesh.param import Param, named_params, with_params
from meshloom.models.config import Head, Model
from meshloom.pretrained.adapted import merged_weights, require_same_base
from meshloom.pretrained.adapter import Adapter
from meshloom.pretrained.export import write_adapter, write_folder
from meshloom.pretrained.folder import ModelFolder
from meshloom.pretrained.sentence.dense import is_dense
from meshloom.pretrained.tensor_map import each_tensor, first_few
from meshloom.pretrained.tensors import checksum
from meshloom.rundir.directory import ADAPTER, BASE, EXPORT, RunDirectory
from meshloom.storage.paths import locate
from meshloom.training.state import State

log = logging.getLogger(__name__)

_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True, kw_only=True, eq=False)
class LoraJob(TaskJob):
    _opened_base: list[ModelFolder] = field(default_factory=list)

    def introduce(self) -> None:
        super().introduce()
        pretrained = self.pretrained
        if isinstance(pretrained, Adapted):
            continued_factors(pretrained, self.setup, self._targets)
            log.info("Going on with the adapter of %s.", pretrained.name)
        if pretrained is None:
            log.warning("Without --init, LoRA freezes random weights. That is good only for a trial.")
        trained = sum(math.prod(param.shape) for param in named_params(self.abstract_trainable()).values())
        in_full = f", with {first_few(sorted(self._targets.full), 6)} in full" if self._targets.full else ""
        lora = self.config.lora
        log.info(
            "LoRA of rank %s and alpha %g trains %s weights%s.",
            lora.rank,
            lora.alpha,
            f"{trained:,}",
            in_full,
        )
        if lora.base and (base := locate(lora.base)).name == EXPORT and RunDirectory(base.parent).holds_run():
            log.warning("This run needs %s as it is, and a resume of its run would write over it.", base)

    def prepare(self, directory: RunDirectory | None = None, *, steps: int | None = None) -> None:
        if directory:
            self.fingerprints["base"] = self._checked_base(directory)
        super().prepare(directory, steps=steps)

    def keep(self, directory: RunDirectory, state: State) -> None:
        if self.config.lora.base is None and int(state.step) == 0:
            write_folder(
                directory.path / BASE,
                state.model,
                config=self.config.model,
                head=replace(self._head, mean=(), scale=()),  # So that no tensor is converted.
                tokenizer=self.tokenizer,
                settings={},
                cache=self.config.cache,
                layout=self.layout,
                kept_files=self.kept_files,
            )
        super().keep(directory, state)

    def initial_state(self) -> State:
        weights = self._pretrained_weights
        if weights is None or not isinstance(weights.pretrained, Adapted):
            return super().initial_state()
        factors = continued_factors(weights.pretrained, self.setup, self._targets)
        state = self.blueprint.create(seed=self.config.train.seed, given=self._unmerged(weights, factors))
        params = continuing(factors, named_params(state.model), self._targets, self.layout)
        return replace(state, model=with_params(state.model, params))

    def stored(self, model: Model) -> Any:
        return self.blueprint.frozen.changing(model)

    def restored(self, stored: Any, directory: RunDirectory) -> Model:
        like = self.abstract_state().model
        params = named_params(like)
        wanted = {
            path: (params[path], where) for path, where in self._targets.slices.items() if path not in stored
        }
        return with_params(like, self._base(directory.path).read(wanted, self.layout) | stored)

    def export(self, model: Model, out: Path) -> None:
        weight = functools.partial(merged_weight, named_params(model), self._targets)
        self._write_merged(each_tensor(self._targets.slices, weight, self.layout, dtype=_FLOAT32), out)

    def export_adapter(self, model: Model, out: Path, *, run: Path | None = None) -> Adapter:
        base = self._base(run)
        adapter = to_adapter(named_params(model), self._targets, base, self.layout)
        write_adapter(out, adapter, base=base.weights, **self._described)
        return adapter

    def export_run(self, model: Model, run: Path) -> None:
        """As in PEFT, the adapter is merged into the base's own files, which may have more bits than ours."""
        adapter = self.export_adapter(model, run / ADAPTER, run=run)
        like = self.config.model.abstract(self._head)
        wanted = {path: (param, self._targets.slices[path]) for path, param in named_params(like).items()}
        merged = merged_weights(self._base(run), adapter, self.config.model)
        self._write_merged(merged.each_tensor(wanted, dtype=_FLOAT32), run / EXPORT)

    def _write_merged(self, tensors: Iterable[tuple[str, np.ndarray]], out: Path) -> None:
        like = self.config.model.abstract(self._head)
        write_folder(
            out, like, tensors=tensors, cache=self.config.cache, layout=self.layout, **self._described
        )

    @property
    def _backward_share(self) -> float:
        """Gradients pass through the frozen layers, and only theirs are left out."""
        return (1 + self._trainable_share) / 2

    @property
    def _head(self) -> Head:
        return self.setup.objective.head

    @functools.cached_property
    def _targets(self) -> Targets:
        return Targets.of(self.config, self._head)

    def _base(self, run: Path | None) -> ModelFolder:
        """It is opened once, so that its checksum is computed once."""
        if not self._opened_base:
            require(
                run or self.config.lora.base, "An adapter needs a base that stays. Start from a model folder."
            )
            self._opened_base.append(open_base(self.config, run or Path()))
        return self._opened_base[0]

    def _checked_base(self, directory: RunDirectory) -> str:
        """Its checksum, which is the one that the run has recorded, if it has."""
        if self.config.lora.base is None and not directory.checkpoints.steps():  # `keep` is yet to write it.
            params = named_params(self.initial_state().model)
            tensors = each_tensor(self._targets.slices, params.__getitem__, self.layout, dtype=_FLOAT32)
            return checksum((name, tensor) for name, tensor in tensors if not is_dense(name))
        base = self._base(directory.path)
        if directory.holds_run():
            recorded = directory.description["fingerprints"]["base"]
            require_same_base(base, recorded, of=str(directory.path), fix=MOVED_BASE)
        return base.weights.checksum

    def _unmerged(self, weights: PretrainedWeights, continued: Collection[str]) -> dict[str, Param]:
        """The weights of a model with an adapter, in which all is merged but the `continued` layers."""
        pretrained = weights.pretrained
        assert isinstance(pretrained, Adapted)
        rest = pretrained.adapter.without(
            lambda layer: pretrained.base.weights.usual_name(layer) in continued
        )
        return weights.load(self.layout, read=merged_weights(pretrained.base, rest, pretrained.model).read)
