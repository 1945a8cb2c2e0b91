"""From a model's trained weights to PEFT's tensors, and from another adapter's to a model's first."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from meshloom.jobs.lora.targets import Targets
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import LAYER, Param
from meshloom.mesh.placement import to_devices
from meshloom.models.registry import family_of
from meshloom.pretrained.adapter import PREFIX, TASK_TYPES, Adapter, Factors
from meshloom.pretrained.folder import ModelFolder
from meshloom.pretrained.tensor_map import TensorSlice, each_tensor
from meshloom.pretrained.tensors import Tensor
from meshloom.storage.paths import absolute

_FLOAT32 = np.dtype(np.float32)


def to_adapter(params: Mapping[str, Param], targets: Targets, base: ModelFolder, layout: Layout) -> Adapter:
    """`params` has those that train, by path. Every process must take part."""
    slices = _factor_slices(targets, params) | _full_slices(targets)
    tensors = dict(each_tensor(slices, params.__getitem__, layout, dtype=_FLOAT32))
    names = family_of(targets.config.model).weight_names(targets.config.model)
    # PEFT gives each layer that it saves a copy of its own, so tied layers are all saved.
    copies = {
        second: first
        for second, first in names.tied_in(targets.head.kind).items()
        if PREFIX + first in tensors
    }
    tensors |= {PREFIX + second: tensors[PREFIX + first] for second, first in copies.items()}
    saved = {_outermost(module, targets) for module in targets.full}
    saved |= {name.rpartition(".")[0] for name in copies}
    target_modules = _target_modules(targets)
    if targets.head.kind == "none":  # PEFT then wraps the body, whose names have no prefix.
        prefix = names.prefixed("")
        tensors = {PREFIX + name.removeprefix(PREFIX + prefix): x for name, x in tensors.items()}
        saved = {module.removeprefix(prefix) for module in saved}
        target_modules = [module.removeprefix(prefix) for module in target_modules]
    lora = targets.config.lora
    config = {
        "peft_type": "LORA",
        "task_type": {**TASK_TYPES, "none": "FEATURE_EXTRACTION"}.get(targets.head.kind),
        "base_model_name_or_path": base.name.partition("@")[0] if base.commit else absolute(base.name),
        "revision": base.commit,
        "inference_mode": True,
        "r": lora.rank,
        "lora_alpha": _whole_if_possible(lora.chosen_alpha),
        "use_rslora": lora.rslora is True,
        "lora_dropout": lora.dropout,
        "target_modules": target_modules,
        "modules_to_save": sorted(saved) or None,
        "fan_in_fan_out": names.inputs_first,
        "bias": "none",
    }
    # Older releases of PEFT warn of this key, and with it 0.22 cannot run a T5.
    if copies and targets.head.kind == "lm":
        config["ensure_weight_tying"] = True
    return Adapter(config, {name: Tensor.of(x) for name, x in tensors.items()}, source="the adapter")


def continuing(
    factors: Mapping[str, Factors], params: Mapping[str, Param], targets: Targets, layout: Layout
) -> dict[str, Param]:
    """New matrices with the same products as these `factors`. Any further ranks keep the A of `params`."""
    slices = _factor_slices(targets, params)
    tensors = dict(each_tensor(slices, params.__getitem__, layout, dtype=_FLOAT32))
    for module, old in factors.items():
        tensors[f"{PREFIX}{module}.lora_A.weight"][: old.rank] = old.a.read()
        b = old.b.read().astype(np.float32) * (old.scale / targets.config.lora.scale)
        tensors[f"{PREFIX}{module}.lora_B.weight"][:, : old.rank] = b
    return {
        path: to_devices(layout, where.read(tensors.__getitem__, params[path]), params[path])
        for path, where in slices.items()
    }


def merged_weight(params: Mapping[str, Param], targets: Targets, path: str) -> Param:
    """The base's weight at a path, with what LoRA adds to it, in float32."""
    weight = params[path]
    linear = path.removesuffix(".weight")
    if linear not in targets.linears:
        return weight
    a = params[f"{targets.owner_of_a(linear)}.lora_a"].value
    b = params[f"{linear}.lora_b"].value
    layers = weight.sizes.get(LAYER, 1)
    rank = a.shape[-1]
    product = jnp.matmul(a.reshape(layers, -1, rank), b.reshape(layers, rank, -1), precision="highest")
    return replace(
        weight, value=weight.value + targets.config.lora.scale * product.reshape(weight.value.shape)
    )


def _factor_slices(targets: Targets, params: Mapping[str, Param]) -> dict[str, TensorSlice]:
    rank = targets.config.lora.rank
    assert rank

    def slice_of(where: TensorSlice, factor: str, **layout: Any) -> TensorSlice:
        names = {module: f"{PREFIX}{module}.lora_{factor}.weight" for module in where.modules}
        absent = {name for module, name in names.items() if module not in targets.adapted}
        return replace(where, names=list(names.values()), transposed=True, absent=absent, **layout)

    slices = {}
    for path, where in targets.linears.items():
        inputs, outputs = where.shape[::-1] if where.transposed else where.shape
        slices[f"{path}.lora_b"] = slice_of(where, "B", shape=(outputs, rank))
        if f"{path}.lora_a" in params:
            slices[f"{path}.lora_a"] = slice_of(where, "A", shape=(rank, inputs), columns=slice(None))
    return slices


def _full_slices(targets: Targets) -> dict[str, TensorSlice]:
    slices = {}
    for path, where in targets.slices.items():
        kept = {name for name in where.stored_names if name.rpartition(".")[0] in targets.full}
        if kept:
            absent = {PREFIX + name for name in where.names if name not in kept}
            slices[path] = replace(where, names=[PREFIX + name for name in where.names], absent=absent)
    return slices


def _outermost(module: str, targets: Targets) -> str:
    """PEFT saves a `classifier` as a whole, and would wrap the layers inside it a second time."""
    outer = module.partition(".")[0]
    inside = {x for where in targets.slices.values() for x in where.modules if x.partition(".")[0] == outer}
    return outer if inside <= targets.full else module


def _target_modules(targets: Targets) -> list[str]:
    """Short names, such as q_proj, where they mean the same layers. Servers go by those."""
    modules = {module for where in targets.slices.values() for module in where.modules}

    def shortest(module: str) -> str:
        last = module.rpartition(".")[2]
        is_exact = all(x in targets.adapted for x in modules if x.endswith(f".{last}"))
        return last if is_exact else module

    return sorted(set(map(shortest, targets.adapted)))


def _whole_if_possible(number: float) -> float:
    return int(number) if number % 1 == 0 else number
