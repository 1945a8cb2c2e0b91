"""The tensors of a model folder: their names, the head that they make, and their way to the devices."""

import functools
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from meshloom.errors import require
from meshloom.mesh import processes
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import Param
from meshloom.mesh.placement import to_devices
from meshloom.models.config import Head, HeadKind, ModelConfig, default_labels
from meshloom.models.registry import family_of
from meshloom.pretrained import configs
from meshloom.pretrained.tensor_map import Wanted
from meshloom.pretrained.tensors import Tensor, checksum

log = logging.getLogger(__name__)


class FolderWeights:
    def __init__(
        self,
        stored: Mapping[str, Tensor],
        *,
        model: ModelConfig,
        stated: Mapping[str, Any],
        source: str,
        dense: Mapping[str, Tensor],
    ) -> None:
        """`stated` is the folder's config.json, and `dense` has the tensors of any Dense modules."""
        self.dense = dense
        self._as_stored = stored
        self._stated = stated
        self._source = source
        self._family = family_of(model)
        self._names = self._family.weight_names(model)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self._with_dense.items()}

    @functools.cached_property
    def head(self) -> Head:
        kind = self._head_kind()
        if kind not in ("classify", "tag"):
            return Head(kind)
        output = self.tensors.get(f"{self._names.heads[kind]['classes']}.weight")
        labels = configs.read_labels(self._stated, source=self._source)
        labels = labels or default_labels(output.shape[0] if output and output.shape else 2)
        problem = self._stated.get("problem_type") if kind == "classify" else None
        return Head(
            kind,
            labels,
            multi_label=problem == "multi_label_classification",
            several_outputs=problem == "regression" and len(labels) > 1,
        )

    def read(self, wanted: Wanted, layout: Layout) -> dict[str, Param]:
        """The files are mapped, and the host holds one device's part of one weight at a time."""
        return {
            path: to_devices(layout, where.read(lambda name: self._with_dense[name].read(), like), like)
            for path, (like, where) in wanted.items()
        }

    def each_tensor(self, wanted: Wanted, *, dtype: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
        for name in dict.fromkeys(name for _, where in wanted.values() for name in where.stored_names):
            yield name, np.ascontiguousarray(self._with_dense[name].read(), dtype)

    @functools.cached_property
    def checksum(self) -> str:
        """Every process must ask for it, and only the first reads the files."""
        return processes.on_leader(lambda: checksum((name, x.read()) for name, x in self.tensors.items()))

    def usual_name(self, name: str) -> str:
        """Today's name of a tensor, as a model with a head has it."""
        name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
        for old, new in self._names.renamed.items():
            name = re.sub(f"^{re.escape(old)}", new, name)
        for old, new in self._names.renamed_parts.items():
            name = name.replace(old, new)
        unprefixed = {each.partition(".")[0] for each in self._names.body.values()} | {"pooler"}
        return self._names.prefixed(name) if name.partition(".")[0] in unprefixed else name

    @functools.cached_property
    def _with_dense(self) -> dict[str, Tensor]:
        return {**self.tensors, **self.dense}

    def _head_kind(self) -> HeadKind:
        """By the class that the config names, or else by the tensors. A head that we lack counts as none."""
        classes = str(self._stated.get("architectures") or "")
        classifiers: list[HeadKind] = [k for k in ("qa", "classify", "tag") if k in self._family.classes]
        for kind in classifiers:
            # Any model's class counts, so that a relative that is stored as BERT keeps its head.
            if f"For{self._family.classes[kind].rpartition('For')[2]}" in classes:
                return kind
        kinds: list[HeadKind] = [
            "pretraining",
            "masked-lm",
            *([] if classes else classifiers),
            "lm",
            "seq2seq",
        ]
        return next(filter(self._has_head, kinds), "none")

    def _has_head(self, kind: HeadKind) -> bool:
        layers = self._names.heads.get(kind)
        return layers is not None and all(
            any(name.startswith(layer) for name in self.tensors) for layer in layers.values()
        )

    def _unstacked(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Each expert's matrices, if the tensor holds those of a whole layer."""
        end = next(filter(name.endswith, self._names.stacked), None)
        if end is None or len(tensor.shape) != 3:
            yield name, tensor
            return
        matrices = self._names.stacked[end]
        for expert, whole in enumerate(tensor.unstacked()):
            for matrix, part in zip(matrices, whole.split(len(matrices)), strict=True):
                yield name.removesuffix(end) + matrix.format(expert), part

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        """Under their usual names, and each tied tensor once."""
        renamed = {self.usual_name(name): tensor for name, tensor in self._as_stored.items()}
        weights = {name: x for name, x in renamed.items() if not name.endswith(self._names.buffers)}
        tensors = dict(part for name, x in weights.items() for part in self._unstacked(name, x))
        for name in self._names.zeros:
            if zeros := tensors.pop(name, None):
                require(
                    not zeros.read().any(), f"{self._source}: {name} is supported only if it is all zeros."
                )
        for second, first in self._names.tied.items():
            repeated = tensors.pop(second, None)
            if repeated is None or np.array_equal(
                tensors.setdefault(first, repeated).read(), repeated.read()
            ):
                continue
            require(
                second.endswith(".bias"),
                f"{self._source}: {second} differs from {first}, and only tied weights are supported.",
            )
            # As in albert-base-v2.
            log.warning(
                "%s: %s is used, as in `transformers`, and not %s, which differs.",
                self._source,
                second,
                first,
            )
            tensors[first] = repeated
        return tensors
