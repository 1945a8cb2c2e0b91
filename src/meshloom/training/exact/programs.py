"""A function as a program for each of this process's replicas."""

import functools
from collections.abc import Callable
from typing import Any

from meshloom.mesh.compiler import jit_on
from meshloom.mesh.exact.replicas import ByReplica, Replicas
from meshloom.mesh.layout import Layout
from meshloom.mesh.placement import constrain_stored


class Programs:
    def __init__(self, replicas: Replicas, function: Callable[..., Any], **options: Any) -> None:
        """`function` takes a replica's layout, and then pytrees."""

        def on(layout: Layout, *arguments: Any) -> Any:
            return constrain_stored(layout, function(layout, *arguments))

        self.by_replica = {
            number: jit_on(replica, functools.partial(on, replica), training=True, **options)
            for number, replica in replicas.local.items()
        }

    def __call__(self, *arguments: ByReplica) -> ByReplica:
        """On the replicas that the last argument is on."""
        return {n: self.by_replica[n](*(each[n] for each in arguments)) for n in arguments[-1]}
