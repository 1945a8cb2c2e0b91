"""The update, which every replica computes on whole weights, as XLA's code for a slice may round otherwise.

So that FSDP need not gather all of the optimizer's state at once, the weights are updated a part at a time.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from meshloom.mesh.exact.replicas import ByReplica, Replicas
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import cast, named_arrays, with_arrays
from meshloom.training.exact.programs import Programs
from meshloom.training.freezing import Frozen
from meshloom.training.guard import Guard
from meshloom.training.metrics import Metrics
from meshloom.training.state import State
from meshloom.training.update import StepOutput, apply_if_finite, are_finite, propose, squared_norms

_LEAST_PART = 1 << 22  # Elements. Each part is a program to compile.


class Update:
    def __init__(self, replicas: Replicas, guard: Guard, like: State, *, in_parts: bool) -> None:
        """`in_parts` is for an optimizer that treats each weight by itself."""
        self._replicas = replicas
        self.guard = guard
        self.parts = _parts_of(like) if in_parts else [like]
        """Abstract states, each with some of the weights."""
        self._trainable = [jax.eval_shape(part.frozen.trainable, part.model) for part in self.parts]
        self._paths = list(named_arrays(jax.eval_shape(like.frozen.trainable, like.model)))
        self._squares = Programs(
            replicas, lambda _, health, sums: squared_norms(sums[0], health, guard=guard)
        )
        self._check = Programs(replicas, self._are_finite)
        self._apply = Programs(replicas, self._applied, donate_argnums=0)

    def __call__(self, state: State, sums: ByReplica) -> tuple[State, StepOutput]:
        """`sums` has the gradient and the metrics. `state` is donated."""
        replicas = self._replicas
        arrays = named_arrays(state)
        squares = self._squares(replicas.gather(state.health), sums)
        metrics = {n: each for n, (_, each) in sums.items()}
        by_path = {n: named_arrays(each) for n, (each, _) in sums.items()}
        grads = [{n: with_arrays(like, each) for n, each in by_path.items()} for like in self._trainable]

        finite: ByReplica = {n: {} for n in sums}
        if self.guard.may_overflow:  # All parts must be sound before any is changed.
            for part, part_grads in zip(self.parts, grads, strict=True):
                checked = self._check(replicas.gather(with_arrays(part, arrays)), part_grads, squares)
                finite = {n: {**finite[n], **checked[n]} for n in checked}

        changed: dict[str, jax.Array] = {}
        for part, part_grads in zip(self.parts, grads, strict=True):
            # A part is donated, and the next one also needs the step, the health and the optimizer's counts.
            stored = jax.tree.map(lambda x: x if x.ndim else x.copy(), with_arrays(part, arrays))
            results = self._apply(replicas.gather(stored), part_grads, metrics, squares, finite)
            changed |= named_arrays(replicas.scatter({n: each for n, (each, _) in results.items()}))
            _, output = results[min(results)]
            del results
            for x in jax.tree.leaves(stored):
                if x.ndim:  # With FSDP, a gathered copy was donated in its place.
                    x.delete()
        return with_arrays(state, changed), output

    def _are_finite(self, _: Layout, part: State, grads: Any, squares: jax.Array) -> dict[str, jax.Array]:
        return named_arrays(are_finite(propose(part, grads, squares, guard=self.guard), guard=self.guard))

    def _applied(
        self, _: Layout, part: State, grads: Any, metrics: Metrics, squares: jax.Array, finite: dict[str, Any]
    ) -> tuple[State, StepOutput]:
        candidate = propose(part, grads, squares, guard=self.guard)
        finite_weights = [finite.get(path, True) for path in self._paths]
        part, output = apply_if_finite(part, candidate, metrics, squares, finite_weights, guard=self.guard)
        return part, jax.tree.map(lambda x: x[None], output)  # As for a dispatch of one step.


def _parts_of(like: State) -> list[State]:
    """As small as the largest weight allows. Their arrays have the paths that they have in the whole."""
    params = like.frozen.changing(like.model)
    largest = max(_LEAST_PART, *(param.value.size for param in params.values()))
    bundles: list[list[str]] = [[]]
    for path, param in params.items():
        if param.value.size + sum(params[each].value.size for each in bundles[-1]) > largest:
            bundles.append([])
        bundles[-1].append(path)

    def part(paths: list[str]) -> State:
        model = {path: params[path] for path in paths}
        frozen = Frozen(tuple((path, layers) for path, layers in like.frozen.layers if path in model))
        init = jax.eval_shape(
            lambda model: like.optimizer.init(cast(frozen.trainable(model), jnp.float32)), model
        )
        return replace(like, model=model, optimizer_state=init, frozen=frozen)

    return list(map(part, bundles))
