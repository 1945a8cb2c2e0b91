"""How a split is cut into steps and batches, which depends on the model, the layout and the device."""

import math

import numpy as np

from meshloom.data.batches import Batches, Steps, StepsByExamples, StepsByTokens
from meshloom.data.groups import NOMINAL_STEPS, Groups
from meshloom.data.row_by_row import ROW_TOKENS, RowByRow
from meshloom.data.shapes import ALIGNMENT, COMPILE_COST
from meshloom.errors import require
from meshloom.jobs.setup import Setup, goes_row_by_row
from meshloom.jobs.splits import Split
from meshloom.mesh.devices import on_accelerator
from meshloom.mesh.exact.replicas import Replicas
from meshloom.mesh.local import local_shards
from meshloom.mesh.placement import has_pipeline
from meshloom.mesh.tuning import tuning
from meshloom.nn.attention.kernels import KERNELS

_CPU_COMPILE = 1.5e12  # Compiling a step takes a CPU about as long as this much arithmetic.
_LAYERS_PER_COMPILE = 6  # Unrolled, so many take as long as a scan.
_ROUND_TOKENS = 256


def steps_by_tokens(
    split: Split, tokens: int, *, seed: int, steps: int | None, total: int | None
) -> StepsByTokens:
    examples = split.dataset.examples
    order = split.order(seed)
    require(examples.most_parts == 1, "This loss takes a fixed number of examples in a step. Use --batch.")

    def lengths(start: int, stop: int) -> np.ndarray:
        return examples.sizes(order.take(start, stop))[:, : examples.sequences].sum(axis=1)

    longest = lengths(0, min(split.size, 1 << 20)).max()
    require(
        longest <= tokens,
        f"--batch-tokens is {tokens:,}, but an example has {longest:,} tokens. Raise it.",
    )
    return StepsByTokens(tokens, lengths, steps=steps, total=total)


def batches_of(
    split: Split, setup: Setup, steps: Steps, *, seed: int, round_shapes: bool = False, training: bool = False
) -> Batches:
    """With `round_shapes`, other data of this kind will mostly find its programs compiled."""
    model = setup.config.model
    execution = setup.config.execution
    layout = setup.ctx.layout
    examples = split.dataset.examples
    microbatches = min(setup.config.train.groups or execution.microbatches, steps.size)
    if round_shapes:
        examples = examples.with_round_capacity()
    elif execution.packing:
        batch = min(steps.size, steps.total) if isinstance(steps, StepsByExamples) else steps.size
        shards = microbatches * layout.batch_shards
        examples = examples.with_best_capacity(split.order(0), batch=batch, shards=shards, embed=model.embed)
    compile_cost = min(_compile_cost(split, setup, steps.size), COMPILE_COST)
    if training and goes_row_by_row(setup.config, layout) and steps.size * split.mean_lengths[0] > ROW_TOKENS:
        return RowByRow(examples, split.order(seed), steps, compile_cost=compile_cost)
    return Batches(
        examples,
        split.order(seed),
        steps,
        packed=execution.packing,
        microbatches=microbatches,
        shards=layout.batch_shards,
        local_shards=local_shards(layout),
        compile_cost=compile_cost,
        unpadding_cost=_unpadding_cost(setup),
        bounded=_counts_segments(setup),
        multiple=_ROUND_TOKENS if round_shapes else ALIGNMENT,
    )


def groups_of(split: Split, setup: Setup, steps: Steps, *, count: int, replicas: Replicas) -> Groups:
    """The batches of an exact run."""
    config = setup.config
    examples = split.dataset.examples
    batch = steps.lasting(NOMINAL_STEPS).size
    shards = replicas.first.batch_shards
    if config.execution.packing:
        examples = examples.with_best_capacity(
            split.order(0), batch=batch, shards=count * shards, embed=config.model.embed
        )
    return Groups(
        examples,
        split.order(config.train.seed),
        steps,
        count=count,
        local=[number for number in range(count) if number % replicas.count in replicas.local],
        shards=shards,
        local_shards=local_shards(replicas.first),
        packed=config.execution.packing,
        compile_cost=_compile_cost(split, setup, batch),
        unpadding_cost=_unpadding_cost(setup),
        bounded=_counts_segments(setup),
    )


def _compile_cost(split: Split, setup: Setup, batch: int) -> float:
    """Of a further shape, in steps of so many examples."""
    if on_accelerator():
        return COMPILE_COST
    model = setup.config.model
    length = split.mean_lengths[0]
    step_flops = 3 * batch * length * model.flops_per_token(length=length)
    scans = max(model.layers / _LAYERS_PER_COMPILE, 1) if setup.ctx.unroll else 1
    return _CPU_COMPILE * scans / step_flops


def _unpadding_cost(setup: Setup) -> float:
    execution = setup.config.execution
    layout = setup.ctx.layout
    # These cut a batch up further, or join steps, after its tokens were counted.
    needs_rows = has_pipeline(layout) or layout.ways("seq") > 1 or execution.steps_per_dispatch > 1
    return math.inf if needs_rows or not execution.packing else tuning(layout).unpadding_cost


def _counts_segments(setup: Setup) -> bool:
    return setup.ctx.kernel is not None and KERNELS[setup.ctx.kernel].counts_segments
