"""Methods that `ml.Layout` was released with, which users' programs may call. Ours call the functions."""

import functools
from collections.abc import Callable
from typing import Any

from meshloom.mesh import local, placement
from meshloom.mesh.dim_patterns import parse_dims
from meshloom.mesh.layout import Layout, OneDevice
from meshloom.mesh.partition import on_each_device

_PROPERTIES: dict[str, Callable[[Layout], Any]] = {
    "has_pipeline": placement.has_pipeline,
    "own_devices": local.local_devices,
    "own_shards": local.local_shards,
}
_METHODS: dict[str, Callable[..., Any]] = {
    "any_process": local.any_process,
    "bytes_held": lambda layout, param: placement.bytes_per_device(layout, param),
    "check": placement.check_mesh,
    "check_rules": placement.check_rules,
    "constrain_stored": placement.constrain_stored,
    "fetch": placement.to_host,
    "idle_axes": placement.idle_axes,
    "in_use": placement.for_loss,
    "naming": placement.for_own_model,
    "on_each_device": on_each_device,
    "one_device": lambda layout: OneDevice("data=1"),
    "own_rows": local.local_rows,
    "pad": placement.pad_vocab,
    "params": placement.as_params,
    "parse": lambda layout, text: parse_dims(text, layout.storage_rules),
    "place": placement.to_devices,
    "place_batch": local.place_batch,
    "splitting": placement.weight_axes,
    "storage": placement.stored_shardings,
    "stored_axes": placement.stored_axes,
}


def released_attribute(layout: Layout, name: str) -> Any:
    if name in _PROPERTIES:
        return _PROPERTIES[name](layout)
    if name in _METHODS:
        return functools.partial(_METHODS[name], layout)
    raise AttributeError(f"'Layout' object has no attribute {name!r}")
