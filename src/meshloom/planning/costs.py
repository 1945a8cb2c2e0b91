"""A step's memory, communication and time on one layout, by arithmetic alone.

The memory and the bytes follow what XLA compiles the step to, and `benchmarks/planning.py` holds them to it.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from meshloom.mesh.axes import STORAGE, Sizes, ways
from meshloom.mesh.param import LAYER, VOCAB
from meshloom.nn.context import Remat
from meshloom.nn.log_probs import chunks_for
from meshloom.nn.stack import trims_last_layer
from meshloom.planning.hardware import Chip
from meshloom.planning.workload import Tower, Workload

_EFFICIENCY = 0.8  # Of the peak, in a model's matrix products.
_LATENCY = 5e-6  # Of each round of a collective.


class Transfer(NamedTuple):
    kind: str
    axes: tuple[str, ...]
    bytes: float
    times: float


class Seconds(NamedTuple):
    compute: float
    communication: float
    idle: float


@dataclass(frozen=True)
class Cost:
    """All is for one device and one step."""

    work: Workload
    sizes: Sizes
    microbatches: int
    remat: Remat

    def memory(self) -> float:
        """XLA gives most large arrays room of their own for the whole step, so the parts add up.

        The state, the gradients and what the layers keep are counted. The multiples of the rest are fitted.
        """
        work = self.work
        table = 4 * self._vocab * self.work.towers[0].embed
        gradients = 4 * self._held(work.weights) * min(self._passes, 2)
        logits = 4 * self._end_rows * self._outputs * self._vocab / self._chunks
        head = {None: 0, "whole": 2.5 * logits, "chunked": 1.85 * logits + 1.1 * table}[work.logits]
        kept = list(map(self._kept, work.towers))
        ticks = self._ticks
        # A pipeline keeps that for every tick, and copies one tick's share out of the rest.
        layers = ticks * sum(kept) + max(kept) if self.sizes["stage"] > 1 else sum(kept)
        layers += max(map(self._scratch, work.towers))
        return self._held(work.state) + gradients + layers + head + table * (2 + 2.8 * (len(work.towers) - 1))

    def transfers(self) -> list[Transfer]:
        every = [*self._of_ends(), *(each for tower in self.work.towers for each in self._of_tower(tower))]
        return [each for each in every if self._ways(*each.axes) > 1]

    def seconds(self, chip: Chip) -> Seconds:
        """Nothing is taken to overlap."""
        work = self.work
        rate = _EFFICIENCY * (chip.float32_flops if work.itemsize == 4 else chip.flops)
        layers = sum(
            self._layer_seconds(tower, rate, chip) * self._layer_runs(tower) for tower in work.towers
        )
        idle = layers * (self.sizes["stage"] - 1) / self._ticks
        logits = self._passes * self._end_rows * self._outputs * self._vocab * bool(work.logits)
        head = 6 * logits * work.towers[0].embed / rate + 24 * logits / chip.bandwidth
        update = (2 * self._held(work.state) + 12 * self._passes * self._held(work.weights)) / chip.bandwidth
        return Seconds(
            layers - idle + head + update, sum(self._sending(t, chip) for t in self.transfers()), idle
        )

    def _ways(self, *axes: str) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def _held(self, amounts: Mapping[tuple[str, ...], int]) -> float:
        return sum(n / math.prod(ways(d, STORAGE, self.sizes) for d in dims) for dims, n in amounts.items())

    @functools.cached_property
    def _rows(self) -> int:
        """Of a microbatch."""
        return math.ceil(self.work.rows / (self.microbatches * self._ways("data", "fsdp")))

    @property
    def _passes(self) -> int:
        """Through the embeddings and the head, which a pipeline makes once."""
        return self.microbatches if self.sizes["stage"] == 1 else 1

    @property
    def _ticks(self) -> int:
        return self.microbatches + self.sizes["stage"] - 1

    @property
    def _end_rows(self) -> int:
        rows = self._rows * self.microbatches // self._passes
        stages = self.sizes["stage"]
        return rows if rows % stages else rows // stages

    @property
    def _outputs(self) -> float:
        return self.work.outputs / self.sizes["sequence"]

    @property
    def _vocab(self) -> int:
        return math.ceil(self.work.vocab / self.sizes["tensor"])

    def _tokens(self, length: int) -> int:
        return self._rows * math.ceil(length / self.sizes["sequence"])

    def _layers(self, tower: Tower) -> float:
        work = self.work
        layers = tower.depth / self.sizes["stage"]
        trims = len(work.towers) == 1 and self.sizes["stage"] == 1
        if trims and trims_last_layer(tower.depth, work.outputs, tower.length, self.sizes["sequence"]):
            return layers - 0.8 * (1 - work.outputs / tower.length)  # All but the keys and values shrink.
        return layers

    def _layer_runs(self, tower: Tower) -> float:
        return self._layers(tower) * self._ticks

    def _kept(self, tower: Tower) -> float:
        kept = tower.kept[self.remat]
        tensor = self.sizes["tensor"]
        tokens = self._tokens(tower.length)
        source = self._tokens(tower.source)
        each = tokens * (kept.whole + kept.by_tensor / tensor) + source * kept.of_source / tensor
        return self._layers(tower) * each

    def _heads(self, tower: Tower) -> int:
        return math.ceil(tower.heads / self._ways("tensor", "sequence"))

    def _scores(self, tower: Tower) -> float:
        return self._rows * self._heads(tower) * tower.length * max(tower.length, tower.source)

    def _scratch(self, tower: Tower) -> float:
        """Of the layer that the backward pass is in."""
        kept = tower.kept["none"]
        tensor = self.sizes["tensor"]
        redone = 0.8 * (kept.whole + kept.by_tensor / tensor) * (self.remat != "none")
        per_token = self.work.itemsize * (3.6 * tower.mlp / tensor + 4.2 * tower.embed) + redone
        gathered = 7.4 * self.work.itemsize * tower.weights / tensor * (self.sizes["fsdp"] > 1)
        return self._tokens(tower.length) * per_token + gathered

    @property
    def _chunks(self) -> int:
        is_chunked = self.work.logits == "chunked"
        return chunks_for(self._end_rows, math.ceil(self._outputs), self.work.vocab) if is_chunked else 1

    def _of_tower(self, tower: Tower) -> Iterator[Transfer]:
        size = self.work.itemsize
        runs = self._layer_runs(tower)
        crosses = bool(tower.source)
        whole_runs = tower.depth / self.sizes["stage"] * self._ticks
        weights = tower.weights / self.sizes["tensor"]
        redone = self.remat == "full"
        # A pipeline's forward pass gathers once for all its ticks.
        forwards = whole_runs / self._ticks if self.sizes["stage"] > 1 and not redone else whole_runs
        x, source = (self._tokens(n) * tower.embed * size for n in (tower.length, tower.source))
        yield Transfer("all-gather", ("fsdp",), weights * size, whole_runs + forwards)
        yield Transfer("reduce-scatter", ("fsdp",), weights * 4, whole_runs)
        yield Transfer("all-reduce", ("sequence",), weights * 4 / self.sizes["fsdp"], whole_runs)
        yield Transfer(
            "all-reduce", ("data",), weights * 4 / self.sizes["fsdp"] * whole_runs / self._ticks, 1
        )
        forward = 2 + crosses
        backward = 3 + tower.ups + crosses
        yield Transfer("all-reduce", ("tensor",), x, runs * (forward + backward + (forward - 1) * redone))
        yield Transfer("all-reduce", ("tensor",), source, runs * 2 * crosses)
        padded = self._heads(tower) * self.sizes["sequence"] * tower.inner / tower.heads
        heads = (x * (1 + crosses / 2) + source / 2) * padded / tower.embed
        yield Transfer("all-to-all", ("sequence",), heads, runs * (8 + 4 * (self.remat != "none")))
        yield Transfer("collective-permute", ("stage",), x + source, 2 * self._ticks)
        yield Transfer("all-reduce", ("stage",), (x + source) * self.microbatches, 4)

    def _of_ends(self) -> Iterator[Transfer]:
        work = self.work
        embed = self.work.towers[0].embed
        table = 4 * self._vocab * embed
        uses = len(work.towers) + bool(work.logits)
        outside = 4 * self._held({dims: n for dims, n in work.weights.items() if LAYER not in dims})
        tables = sum(n for dims, n in work.weights.items() if dims == (VOCAB, "embed")) / (work.vocab * embed)
        yield Transfer("all-gather", ("fsdp",), table, max(tables, 1 + (work.logits == "chunked")))
        apart = uses - (work.logits == "chunked")  # Those that are reduced along the length first.
        # With one microbatch, replicas too reduce each use of a table by itself.
        at_once = self._ticks == 1
        together = ("stage", "fsdp", "sequence", *["data"] * at_once)
        yield Transfer("all-reduce", together, table, self._passes * uses)
        yield Transfer(
            "all-reduce",
            ("sequence",),
            table,
            self._passes * apart * (self._ways(*together) > self.sizes["sequence"]),
        )
        yield Transfer("all-reduce", ("data",), outside, not at_once)
        vectors = self._end_rows * (sum(t.length for t in work.towers) / self.sizes["sequence"]) * embed * 4
        read = self._end_rows * self._outputs * embed * work.itemsize * bool(work.logits)
        yield Transfer("all-reduce", ("tensor",), vectors + read, self._passes)

    def _layer_seconds(self, tower: Tower, rate: float, chip: Chip) -> float:
        tensor = self.sizes["tensor"]
        tokens = self._tokens(tower.length)
        source = self._tokens(tower.source)
        crossing = 2 * tower.embed * tower.inner * bool(tower.source)
        products = 2 * (tokens * (tower.weights - crossing) + source * crossing) / tensor
        scores = self._scores(tower) * (1 + bool(tower.source))
        forwards = 3 + (self.remat == "full")
        flops = forwards * products + (forwards + 1) * 4 * scores * tower.inner / tower.heads
        kept = tower.kept["none"]
        activations = tokens * (kept.whole + kept.by_tensor / tensor)
        traffic = (
            2 * forwards * activations
            + 12 * (forwards + 1) * scores
            + 6 * self.work.itemsize * tower.weights / tensor
        )
        return flops / rate + traffic / chip.bandwidth

    def _sending(self, transfer: Transfer, chip: Chip) -> float:
        """Rings of n devices pass on (n - 1) / n of the whole, and an all-reduce does that twice."""
        devices = self._ways(*transfer.axes)
        axes = list(self.sizes)
        outermost = min(axes.index(axis) for axis in transfer.axes if self.sizes[axis] > 1)
        link = chip.link if self._ways(*axes[outermost:]) <= chip.group else chip.network
        if transfer.kind == "collective-permute":
            return transfer.times * (transfer.bytes / link + _LATENCY)
        rounds = 1 + (transfer.kind == "all-reduce")
        return (
            transfer.times
            * rounds
            * (transfer.bytes * (1 - 1 / devices) / link + _LATENCY * math.log2(devices))
        )
