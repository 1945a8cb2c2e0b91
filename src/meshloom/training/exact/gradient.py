"""A step's gradient as the sum of its groups', in their order. Each replica computes whole groups."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax

from meshloom.mesh.exact.ordered_sum import OrderedSum
from meshloom.mesh.exact.replicas import ByReplica, Replicas
from meshloom.mesh.layout import Layout
from meshloom.nn.context import Context
from meshloom.training.coupled import CoupledLoss, linearised, whole_batch_gradient
from meshloom.training.exact.programs import Programs
from meshloom.training.guard import Guard
from meshloom.training.metrics import LossFunction, Metrics
from meshloom.training.state import State
from meshloom.training.step import Differentiated, loss_weights, share_of_gradient


@dataclass(frozen=True)
class Round:
    """The next group for each of the first `count` replicas."""

    count: int
    groups: ByReplica


@dataclass(frozen=True)
class Feed:
    rounds: list[Round]
    sample: Any
    """Any group, from which even a process that has none knows the shapes of the sums."""


class Gradient:
    """It takes two passes. The first sums what each group needs to know of the whole batch."""

    def __init__(self, replicas: Replicas, loss: LossFunction, ctx: Context, guard: Guard) -> None:
        self._replicas = replicas
        self._loss = loss
        self._ctx = ctx
        self._guard = guard
        programs = functools.partial(Programs, replicas, saves_memory=ctx.saves_memory)
        self._first_pass = programs(self._in_first_pass)
        self._second_pass = programs(self._in_second_pass)
        self._between_passes = programs(self._from_sums)

    def __call__(self, state: State, feed: Feed) -> ByReplica:
        """The gradient and the metrics."""
        states = self._replicas.gather(replace(state, optimizer_state=None))
        shared = self._between_passes(states, self._sum(self._first_pass, feed, states))
        sums = self._sum(self._second_pass, feed, states, {n: each for n, (each, _) in shared.items()})
        return {n: (grads, shared[n][1] or metrics) for n, (grads, metrics) in sums.items()}

    def compiled(self, state: State, group: Any) -> jax.stages.Compiled:
        """The second pass, for an abstract state on this process's first replica."""
        number = min(self._replicas.local)
        sums = self._first_pass.by_replica[number].eval_shape(state, group)
        shared, _ = self._between_passes.by_replica[number].eval_shape(state, sums)
        return self._second_pass.by_replica[number].lower(state, shared, group).compile()

    def _sum(self, programs: Programs, feed: Feed, *arguments: ByReplica) -> ByReplica:
        number = min(self._replicas.local)
        like = programs.by_replica[number].eval_shape(*(each[number] for each in arguments), feed.sample)
        total = OrderedSum(self._replicas, like)
        for each in feed.rounds:
            total.add(programs(*arguments, each.groups), count=each.count)
        return total.result()

    def _in_first_pass(self, layout: Layout, state: State, group: Any) -> Any:
        """What a coupled loss gathers, or else the weights of the loss's terms."""
        weights, loss, ctx, _ = self._at(layout, state)
        if not isinstance(loss, CoupledLoss):
            return loss_weights(weights, group, loss=loss, ctx=ctx)
        with ctx.precision():
            return loss.gather(weights, group, ctx)

    def _from_sums(self, layout: Layout, state: State, sums: Any) -> tuple[Any, Metrics]:
        """What the second pass needs, and the metrics if they are known by now."""
        _, loss, ctx, _ = self._at(layout, state)
        return whole_batch_gradient(loss, sums, ctx) if isinstance(loss, CoupledLoss) else (sums, {})

    def _in_second_pass(self, layout: Layout, state: State, shared: Any, group: Any) -> tuple[Any, Metrics]:
        weights, loss, ctx, scale = self._at(layout, state)
        term_weights = shared
        if isinstance(loss, CoupledLoss):
            loss = linearised(loss, shared)
            term_weights = loss_weights(weights, group, loss=loss, ctx=ctx)
        return share_of_gradient(weights, group, term_weights, loss=loss, ctx=ctx, scale=scale)

    def _at(self, layout: Layout, state: State) -> Differentiated:
        return Differentiated.at(state, self._loss, replace(self._ctx, layout=layout), self._guard)
