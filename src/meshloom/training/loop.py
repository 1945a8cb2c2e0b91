"""The training loop. It is a generator: logging, saving and stopping are ordinary code in the caller."""

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Protocol, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from meshloom.errors import require, unknown
from meshloom.mesh.compiler import compiler_options
from meshloom.mesh.cpu_memory import keeping_freed_memory, release_freed_memory
from meshloom.mesh.local import local_shards, place_batch
from meshloom.mesh.param import named_arrays
from meshloom.mesh.placement import from_local_parts, stored_shardings
from meshloom.nn.context import Context, Remat
from meshloom.training.exact.fingerprint import Fingerprints, as_text, combined
from meshloom.training.feed import prefetched, stack_steps
from meshloom.training.guard import Guard
from meshloom.training.metrics import LossFunction, report
from meshloom.training.state import State
from meshloom.training.step import take_step
from meshloom.training.update import StepOutput

log = logging.getLogger(__name__)


class Indexed(Protocol):
    def __getitem__(self, step: int, /) -> Any: ...


@dataclass(frozen=True)
class Step:
    """A step that has been sent to the devices, and may still be running."""

    number: int
    """Counted from 1."""
    state: State
    """The state at the end of this step's dispatch. The next dispatch reuses its memory."""
    ends_dispatch: bool
    _outputs: StepOutput
    """Of its whole dispatch, on the devices."""
    _offset: int
    _scaled: bool
    _hashes: Mapping[str, jax.Array] | None = None

    @functools.cached_property
    def metrics(self) -> dict[str, Any]:
        """Waits for the step. Read it one step late, and the devices never wait for the host."""
        output = self._output
        reported = report(output.metrics)
        metrics: dict[str, Any] = {
            "loss": reported.pop("loss"),
            "grad_norm": float(output.grad_norm),
            "learning_rate": None if output.learning_rate is None else float(output.learning_rate),
            "skipped": bool(output.skipped),
            "skipped_total": int(output.health.skipped),
        }
        if self._scaled:
            metrics["loss_scale"] = float(output.health.loss_scale)
        if self.fingerprints:
            metrics["fingerprint"] = combined(self.fingerprints)
        return metrics | reported

    @functools.cached_property
    def fingerprints(self) -> Fingerprints:
        """Of the state after this step, in an exact run that asks for them."""
        return as_text(self._hashes or {})

    @property
    def is_done(self) -> bool:
        """Whether the devices have finished it."""
        return self._outputs.skipped.is_ready()  # type: ignore[attr-defined]

    def wait(self) -> None:
        self._outputs.skipped.block_until_ready()

    @property
    def bad_in_a_row(self) -> int:
        """How many steps up to this one were not finite, apart from a loss scale backing off."""
        return int(self._output.health.bad_in_a_row)

    @property
    def first_bad_tensor(self) -> str:
        """The first tensor that was not finite in this step."""
        trainable = named_arrays(jax.eval_shape(self.state.frozen.trainable, self.state.model))
        names = [f"the {kind} of {name}" for kind in ("gradient", "update") for name in trainable]
        is_finite = self._output.finite.ravel()
        bad = [name for name, finite in zip(names, is_finite, strict=True) if not finite]
        return bad[0] if bad else "the loss"

    @functools.cached_property
    def _output(self) -> StepOutput:
        return jax.tree.map(lambda x: x[self._offset], jax.device_get(self._outputs))


class Trainer:
    """The compiled programs of one run: one for each shape of batch."""

    def __init__(
        self,
        loss: LossFunction,
        ctx: Context,
        *,
        guard: Guard,
        microbatches: int = 1,
        steps_per_dispatch: int = 1,
        deterministic: bool = False,
        overlap: bool = True,
        row_widths: Sequence[int] = (),
    ) -> None:
        require(min(microbatches, steps_per_dispatch) > 0, "Microbatches and steps per dispatch start at 1.")
        self.layout = ctx.layout
        self.microbatches = microbatches
        self.steps_per_dispatch = steps_per_dispatch
        self._step = functools.partial(take_step, loss=loss, ctx=ctx, guard=guard, row_widths=row_widths)
        self._scaled = guard.loss_scale == "dynamic"
        self._options = compiler_options(
            devices=ctx.layout.size,
            deterministic=deterministic,
            overlap=overlap,
            training=True,
            kernel_dropout=ctx.kernel == "cudnn-dropout",
            saves_memory=ctx.saves_memory,
        )
        self.programs: dict[Any, jax.stages.Compiled] = {}

    def steps(self, state: State, batches: Indexed, *, until: int) -> Iterator[Step]:
        """Go on from `state.step` until that many steps are done."""

        def load(group: range) -> tuple[range, Any]:
            return group, self._on_host([batches[index] for index in group])

        groups = _dispatches(int(state.step), until, self.steps_per_dispatch)
        with self._memory_policy():
            for group, arrays in prefetched(load, groups):
                state, outputs = self._run(state, self._on_devices(arrays))
                for offset, index in enumerate(group):
                    yield Step(index + 1, state, index == group[-1], outputs, offset, self._scaled)

    def dry_run(self, state: State, batch: Any) -> Step:
        """A batch's loss and gradient, by the program that trains, and the state as it was."""

        def on_devices(value: np.ndarray) -> jax.Array:
            return from_local_parts(self.layout.replicated, (), lambda _: value)

        step, health = jax.tree.map(np.array, (state.step, state.health))
        before_first = replace(state, step=on_devices(np.full_like(step, -1)))
        state, outputs = self._run(before_first, self.feed([batch]))
        state = replace(state, step=on_devices(step), health=jax.tree.map(on_devices, health))
        return Step(int(step), state, True, outputs, 0, self._scaled)

    def _memory_policy(self) -> AbstractContextManager[None]:
        return keeping_freed_memory()

    def _run(self, state: State, feed: Any) -> tuple[State, StepOutput]:
        program = self.dispatch if jax.config.values["jax_disable_jit"] else self.compile(state, feed)
        return program(state, feed)

    def feed(self, batches: Sequence[Any]) -> Any:
        return self._on_devices(self._on_host(batches))

    def _on_devices(self, arrays: Any) -> Any:
        return place_batch(self.layout, arrays, axis=2)

    def _on_host(self, batches: Sequence[Any]) -> Any:
        return stack_steps(
            batches,
            microbatches=self.microbatches,
            shards=self.layout.batch_shards,
            local_shards=local_shards(self.layout),
        )

    def compile(self, state: State, feed: Any) -> jax.stages.Compiled:
        shapes = (jax.tree.structure(feed), *((x.shape, x.dtype) for x in jax.tree.leaves(feed)))
        if shapes not in self.programs:
            shardings = (stored_shardings(self.layout, state), self.layout.replicated)
            program = jax.jit(self.dispatch, donate_argnums=0, out_shardings=shardings)
            release_freed_memory()
            self.programs[shapes] = program.lower(state, feed).compile(self._options)
            release_freed_memory()
        return self.programs[shapes]

    def compile_next(self, state: State, batches: Indexed, *, until: int) -> None:
        """The program that `steps` would start with."""
        group = next(_dispatches(int(state.step), until, self.steps_per_dispatch))
        self.compile(state, self.feed([batches[index] for index in group]))

    def dispatch(self, state: State, feed: Any) -> tuple[State, StepOutput]:
        """The function that is compiled: one step, or a scan over several."""
        if len(jax.tree.leaves(feed)[0]) > 1:
            return jax.lax.scan(self._step, state, feed)
        state, output = self._step(state, jax.tree.map(lambda x: x[0], feed))
        return state, jax.tree.map(lambda x: x[None], output)


def _dispatches(start: int, stop: int, size: int) -> Iterator[range]:
    """Steps that do not fill a dispatch go singly, so that there are only two counts to compile for."""
    while start < stop:
        count = size if start % size == 0 and start + size <= stop else 1
        yield range(start, start + count)
        start += count


def train(
    state: State,
    loss: LossFunction,
    batches: Indexed,
    *,
    steps: int,
    clip: float | None = None,
    microbatches: int = 1,
    steps_per_dispatch: int = 1,
    dtype: DTypeLike = jnp.float32,
    remat: Remat = "none",
) -> Iterator[Step]:
    """Train until `steps` steps are done in all, and yield each one. The `state` passed in is donated.

    `batches[i]` is the batch of step `i + 1`: a pytree of host arrays whose first dimension is the rows.
    `remat` applies to the layers that the loss wraps in `ctx.checkpoint`.
    """
    require(clip is None or clip > 0, f"The clipping norm is {clip}. It must be above 0, or None.")
    if remat not in get_args(Remat):
        raise unknown("remat", remat, get_args(Remat))
    guard = Guard(clip=clip, loss_scale="dynamic" if jnp.dtype(dtype) == jnp.float16 else 1)
    ctx = Context(state.layout, dtype=jnp.dtype(dtype), remat=remat)
    trainer = Trainer(
        with_remat_check(loss),
        ctx,
        guard=guard,
        microbatches=microbatches,
        steps_per_dispatch=steps_per_dispatch,
    )
    return trainer.steps(state, batches, until=steps)


def with_remat_check(loss: LossFunction) -> LossFunction:
    """Warns if `remat` leaves the loss as it is. A checkpoint around all of it would save nothing."""
    is_checked = False

    def checked(model: Any, batch: Any, ctx: Context) -> Any:
        def checkpoints(ctx: Context) -> int:
            program = jax.make_jaxpr(lambda: loss(model, batch, ctx))()
            return str(program).count("prevent_cse=")  # Each checkpoint states it once.

        nonlocal is_checked
        if (
            ctx.remat != "none"
            and not is_checked
            and checkpoints(ctx) == checkpoints(replace(ctx, remat="none"))
        ):
            log.warning(
                "remat=%r saves nothing, as the loss wraps no layer in ctx.checkpoint. Wrap each.",
                ctx.remat,
            )
        is_checked = True
        return loss(model, batch, ctx)

    return checked
