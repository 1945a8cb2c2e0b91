"""For `explain`: what an exact step holds and sends. A group's program is compiled, and the rest counted."""

from collections import Counter
from dataclasses import replace
from typing import Any

import jax

from meshloom.jobs.job import TrainStep
from meshloom.mesh.collectives import Collective, collectives
from meshloom.mesh.param import cast
from meshloom.mesh.placement import as_params, bytes_per_device, placed
from meshloom.training.exact.trainer import ExactTrainer


def exact_footprint(step: TrainStep) -> tuple[int, Counter[Collective]]:
    """The most bytes on a device besides its part of the state, and the collectives."""
    trainer = step.trainer()
    assert isinstance(trainer, ExactTrainer)
    replicas = trainer.replicas
    replica = replicas.first
    state = step.abstract_state()
    feed = trainer.feed(step.usual_batches()[-1:])
    program = trainer.gradient.compiled(placed(replica, replace(state, optimizer_state=None)), feed.sample)
    memory: Any = program.memory_analysis()

    def gathered(tree: Any) -> int:
        """What FSDP has split."""
        params = as_params(step.layout, tree).values()
        sizes = [(bytes_per_device(step.layout, x), bytes_per_device(replica, x)) for x in params]
        return sum(whole for stored, whole in sizes if whole > stored)

    trainable = jax.eval_shape(lambda model: cast(state.frozen.trainable(model), "float32"), state.model)
    gradient = bytes_per_device(replica, trainable)
    rounds = len(feed.rounds)
    traded = gradient if replicas.count > 1 else 0
    largest = max(bytes_per_device(replica, x) for x in as_params(replica, trainable).values())
    running_sum = gradient // replicas.count
    computing = memory.temp_size_in_bytes + (running_sum if rounds > 1 else 0)
    sending = running_sum + 2 * largest if traded else 0
    in_gradient = gathered(state.model) + gradient + max(computing, sending)
    parts = list(map(gathered, trainer.update.parts))
    in_update = gradient + max(parts)

    in_replica = collectives(program.as_text() or "", replica.sizes)
    found = Counter({each: count * rounds for each, count in in_replica.items()})
    between = {
        ("all-to-all", "the gradient"): (traded, rounds),
        ("all-gather", "the gradient"): (traded, 1),
        ("all-gather", "the weights"): (gathered(state.model), 1),
        ("all-gather", "the state, in parts"): (sum(parts), 2 if trainer.update.guard.may_overflow else 1),
    }
    for (kind, what), (size, count) in between.items():
        if size:
            found[Collective(kind, replicas.axes, what, size)] = count
    return max(in_gradient, in_update), found
