"""The loop and the first state of an exact run. The host directs each step, of several small programs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from meshloom.data.groups import Grouped
from meshloom.mesh.compiler import jit_on
from meshloom.mesh.cpu_memory import release_freed_memory, returning_freed_memory
from meshloom.mesh.exact.replicas import Replicas
from meshloom.mesh.local import place_batch
from meshloom.mesh.param import Param, named_arrays, with_arrays
from meshloom.mesh.placement import (
    as_params,
    constrain_stored,
    pad_vocab,
    stored_shardings,
    to_devices,
    to_host,
)
from meshloom.nn.context import Context
from meshloom.training.exact.fingerprint import hashes_of
from meshloom.training.exact.gradient import Feed, Gradient, Round
from meshloom.training.exact.update import Update
from meshloom.training.feed import with_max_fills
from meshloom.training.guard import Guard
from meshloom.training.loop import Indexed, Step, Trainer
from meshloom.training.metrics import LossFunction
from meshloom.training.state import Blueprint, State
from meshloom.training.update import StepOutput


class ExactTrainer(Trainer):
    """Its batches are `Grouped`."""

    def __init__(
        self,
        loss: LossFunction,
        ctx: Context,
        like: State,
        *,
        guard: Guard,
        in_parts: bool,
        fingerprints: bool,
    ) -> None:
        super().__init__(loss, ctx, guard=guard)
        self.layout = like.layout
        self.replicas = Replicas(like.layout)
        self._working = self.replicas.count
        self.gradient = Gradient(self.replicas, loss, ctx, guard)
        self.update = Update(self.replicas, guard, like, in_parts=in_parts)
        self._fingerprints = fingerprints

    def use_one_replica(self) -> None:
        """For all groups, to check the others against it."""
        self._working = 1

    def steps(self, state: State, batches: Indexed, *, until: int) -> Iterator[Step]:
        for taken, step in enumerate(super().steps(state, batches, until=until)):
            if taken == 0:  # The first step compiles most of the programs.
                release_freed_memory()
            yield replace(step, _hashes=hashes_of(step.state)) if self._fingerprints else step

    def _on_host(self, batches: Sequence[Grouped]) -> Feed:
        [batch] = batches

        def group(number: int) -> Any:
            return jax.tree.map(lambda x: x[0], with_max_fills(batch.read(number)))

        rounds = []
        for start in range(0, batch.count, self._working):
            size = min(self._working, batch.count - start)
            rounds.append(Round(size, {n: group(start + n) for n in self.replicas.local if n < size}))
        first = min(self.replicas.local)
        return Feed(rounds, sample=rounds[0].groups[first] if rounds[0].groups else group(0))

    def _on_devices(self, arrays: Feed) -> Feed:
        def place(replica: int, group: Any) -> Any:
            return place_batch(self.replicas.local[replica], group, axis=0)

        rounds = [
            replace(each, groups={replica: place(replica, group) for replica, group in each.groups.items()})
            for each in arrays.rounds
        ]
        first = min(self.replicas.local)
        sample = rounds[0].groups[first] if rounds[0].groups else place(first, arrays.sample)
        return Feed(rounds, sample)

    def compile(self, state: State, feed: Feed) -> Any:
        """The gradient's programs, by running them for one round."""
        jax.block_until_ready(self.gradient(state, replace(feed, rounds=feed.rounds[:1])))

    def compile_next(self, state: State, batches: Indexed, *, until: int) -> None:
        """The first step does that."""

    def _memory_policy(self) -> AbstractContextManager[None]:
        return returning_freed_memory() if self.replicas.count > 1 else super()._memory_policy()

    def _run(self, state: State, feed: Feed) -> tuple[State, StepOutput]:
        return self.update(state, self.gradient(state, feed))


@dataclass(frozen=True)
class ExactBlueprint(Blueprint):
    def create(self, *, seed: int, given: Mapping[str, Param]) -> State:
        """A replica draws the random weights, as a program for the whole mesh might round them otherwise."""
        replica = Replicas(self.layout).first
        like = as_params(self.layout, self.abstract.model)

        def draw(seed: jax.Array) -> dict[str, Param]:
            params = as_params(replica, pad_vocab(replica, self.make_model(jax.random.key(seed))))
            return constrain_stored(replica, {path: x for path, x in params.items() if path not in given})

        drawn = jit_on(replica, draw)(np.uint32(seed))
        stored = {
            path: to_devices(self.layout, to_host(replica, drawn.pop(path)), like[path])
            for path in list(drawn)
        }
        model = with_arrays(self.abstract.model, named_arrays({**stored, **given}))
        shardings = stored_shardings(self.layout, self.abstract)
        return jax.jit(self._around, out_shardings=shardings, donate_argnums=1)(np.uint32(seed), model)
