"""A step's memory, communication and time on one layout, by arithmetic alone.

The memory and the bytes follow what XLA compiles the step to, and `benchmarks/planning.py` holds them to it.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from meshloom.mesh.axes import STORAGE, Sizes, ways
from meshloom.mesh.param import EXPERT, KV_HEADS, LAYER, VOCAB
from meshloom.mesh.tuning import TUNINGS
from meshloom.nn.attention.layer import kv_repeats
from meshloom.nn.context import Remat
from meshloom.nn.log_probs import chunks_for
from meshloom.nn.stack import trims_last_layer
from meshloom.planning.hardware import Chip, Hardware
from meshloom.planning.network import Transfer, transfer_seconds
from meshloom.planning.workload import Saved, StackShape, Workload

_EFFICIENCY = 0.8  # Of the peak, in a model's matrix products.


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
        """XLA gives most large arrays their own memory for the whole step, so the parts add up.

        The state, the gradients and the saved activations are counted. The multiples of the rest are fitted.
        """
        work = self.work
        gradients = 4 * self._per_device(work.trained) * min(self._head_passes, 2)
        if self.sizes["sequence"] > 1 and self.microbatches == 1:  # Their sum is not taken in place.
            of_layers = {dims: count for dims, count in work.trained.items() if LAYER in dims}
            gradients += 4 * self._per_device(of_layers)
        if self.sizes["stage"] > 1:  # The experts' gradients of one tick, beside their sum.
            gradients += 4 * self._per_device({dims: n for dims, n in work.trained.items() if EXPERT in dims})
        logits = 4 * self._head_rows * self._outputs * self._vocab / self._chunks
        table = self._table if work.trains_tables else 0  # Of its gradient.
        head = {None: 0, "whole": 2.5 * logits, "chunked": 1.85 * logits + 1.1 * table}[work.logits]
        embeddings = table * (2 + 2.8 * (len(work.stacks) - 1))
        if not work.trains_tables and self.sizes["fsdp"] > 1:
            embeddings = self._table
        saved = [self._saved(stack) for stack in work.stacks]
        layers = sum(saved)
        if self.sizes["stage"] > 1:  # It saves that for every tick, and copies one tick's share out.
            layers = self._ticks * layers + max(saved)
        scratch = max(map(self._scratch, work.stacks))
        return self._per_device(work.state) + gradients + layers + scratch + head + embeddings

    def transfers(self) -> list[Transfer]:
        every = list(self._of_embeddings_and_head())
        for stack in self.work.stacks:
            every += [*self._of_weights(stack), *self._of_activations(stack)]
            if stack.experts:
                every += self._of_experts(stack)
            if self.work.trades_layers:
                every += self._of_whole_layers(stack)
        return [each for each in every if self._ways(*each.axes) > 1]

    def seconds(self, hardware: Hardware) -> Seconds:
        """Nothing is taken to overlap."""
        work = self.work
        chip = hardware.chip
        rate = _EFFICIENCY * (chip.float32_flops if work.itemsize == 4 else chip.flops)
        layers = sum(self._layer_seconds(each, rate, chip) * self._layer_runs(each) for each in work.stacks)
        idle = layers * (self.sizes["stage"] - 1) / self._ticks
        logits = self._head_passes * self._head_rows * self._outputs * self._vocab if work.logits else 0
        head_flops = (6 if work.trains_tables else 4) * logits * work.stacks[0].embed
        head = head_flops / rate + 24 * logits / chip.bandwidth
        traffic = 2 * self._per_device(work.state) + 12 * self._head_passes * self._per_device(work.trained)
        return Seconds(
            compute=layers - idle + head + traffic / chip.bandwidth,
            communication=sum(transfer_seconds(each, self.sizes, hardware) for each in self.transfers()),
            idle=idle,
        )

    def _ways(self, *axes: str) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def _per_device(self, amounts: Mapping[tuple[str, ...], int]) -> float:
        def shards(dim: str) -> int:
            return self._kv_shards(self.work.stacks[0]) if dim == KV_HEADS else ways(dim, STORAGE, self.sizes)

        return sum(amount / math.prod(map(shards, dims)) for dims, amount in amounts.items())

    def _kv_shards(self, stack: StackShape) -> int:
        """Key-value heads that `tensor` does not divide stay whole."""
        tensor = self.sizes["tensor"]
        return 1 if stack.kv_heads % tensor else tensor

    @functools.cached_property
    def _rows(self) -> int:
        """Of a microbatch."""
        return math.ceil(self.work.rows / (self.microbatches * self._ways(*STORAGE["batch"])))

    @property
    def _ticks(self) -> int:
        return self.microbatches + self.sizes["stage"] - 1

    @property
    def _first_passes(self) -> int:
        """Forward passes that only count the routes. A pipeline has all its microbatches at once."""
        return int(self.work.balances_load and self.microbatches > 1 and self.sizes["stage"] == 1)

    @property
    def _head_passes(self) -> int:
        """Through the embeddings and the head, which a pipeline makes once."""
        return self.microbatches if self.sizes["stage"] == 1 else 1

    @property
    def _head_rows(self) -> int:
        rows = self._rows * self.microbatches // self._head_passes
        stages = self.sizes["stage"]
        return rows if rows % stages else rows // stages

    @property
    def _outputs(self) -> float:
        return self.work.outputs / self.sizes["sequence"]

    @property
    def _vocab(self) -> int:
        return math.ceil(self.work.vocab / self.sizes["tensor"])

    @property
    def _table(self) -> int:
        """The bytes of a table of embeddings while it is in use."""
        return 4 * self._vocab * self.work.stacks[0].embed

    @property
    def _chunks(self) -> int:
        if self.work.logits != "chunked":
            return 1
        scale = TUNINGS["gpu"].logits_scale if self.work.itemsize == 2 else 1  # No device takes more.
        return chunks_for(self._head_rows, math.ceil(self._outputs), self.work.vocab, scale)

    def _tokens(self, length: int) -> int:
        return self._rows * math.ceil(length / self.sizes["sequence"])

    def _layers(self, stack: StackShape) -> float:
        work = self.work
        layers = stack.depth / self.sizes["stage"]
        may_trim = len(work.stacks) == 1 and self.sizes["stage"] == 1 and not stack.experts
        if may_trim and trims_last_layer(stack.depth, work.outputs, stack.length, self.sizes["sequence"]):
            return layers - 0.8 * (1 - work.outputs / stack.length)  # All but the keys and values shrink.
        return layers

    def _layer_runs(self, stack: StackShape) -> float:
        return self._layers(stack) * self._ticks

    def _layer_weights(self, stack: StackShape) -> float:
        """Of one layer while it is in use."""
        of_key_values = 2 * stack.embed * stack.kv_heads * stack.head
        others = stack.weights - of_key_values
        return others / self.sizes["tensor"] + of_key_values / self._kv_shards(stack)

    def _expert_weights(self, stack: StackShape) -> float:
        """Likewise, of its experts."""
        return stack.expert_weights / self._ways("expert", "tensor")

    def _heads(self, stack: StackShape) -> int:
        return math.ceil(stack.heads / self._ways("tensor", "sequence"))

    def _per_token(self, saved: Saved) -> float:
        return saved.whole + saved.by_tensor / self.sizes["tensor"]

    def _hidden_bytes(self, stack: StackShape) -> float:
        """Of one product into the feed-forward, for each token."""
        return self.work.itemsize * stack.active * stack.mlp / self.sizes["tensor"]

    def _saved(self, stack: StackShape) -> float:
        saved = stack.saved[self.remat]
        own = self._tokens(stack.length) * self._per_token(saved)
        if self.sizes["expert"] > 1 and self.remat != "full":  # The experts' products are then recomputed.
            own -= self._tokens(stack.length) * self._hidden_bytes(stack) * stack.mlp_inputs
        of_source = self._tokens(stack.source) * saved.of_source / self.sizes["tensor"]
        return self._layers(stack) * (own + of_source)

    def _scratch(self, stack: StackShape) -> float:
        """Of the layer that the backward pass is in."""
        itemsize = self.work.itemsize
        per_token = 3.6 * self._hidden_bytes(stack) + 4.2 * itemsize * stack.embed
        if stack.experts:  # A row for each of a token's experts, and the tokens of the other devices.
            per_token += itemsize * stack.embed * (3 * stack.active + 4 * (self.sizes["expert"] - 1))
        if self.remat != "none":
            per_token += 0.8 * self._per_token(stack.saved["none"])
        gathered = 7.4 * itemsize * self._layer_weights(stack) if self.sizes["fsdp"] > 1 else 0
        experts = (5 if self.sizes["fsdp"] > 1 else 4) * itemsize * self._expert_weights(stack)
        return self._tokens(stack.length) * per_token + gathered + experts

    def _of_weights(self, stack: StackShape) -> Iterator[Transfer]:
        layers = stack.depth / self.sizes["stage"]
        backwards = layers * self._ticks
        # A pipeline's forward pass gathers once for all its ticks.
        forwards = layers if self.sizes["stage"] > 1 and self.remat != "full" else backwards
        forwards += self._first_passes * backwards
        weights = self._layer_weights(stack) + self._expert_weights(stack)
        dense = 4 * self._layer_weights(stack) * self.work.trained_share
        of_experts = 4 * self._expert_weights(stack) * self.work.trained_share_of_experts
        yield Transfer("all-gather", ("fsdp",), weights * self.work.itemsize, forwards + backwards)
        yield Transfer("reduce-scatter", ("fsdp",), dense + of_experts, backwards)

        shard = dense / self.sizes["fsdp"]
        expert_shard = of_experts / self.sizes["fsdp"]
        yield Transfer("all-reduce", ("expert",), shard, backwards)
        # A pipeline whose loss needs all replicas' routes cannot add up its ticks on each replica first.
        is_each_tick = self._ticks == 1 or (self.work.balances_load and self.sizes["stage"] > 1)
        if is_each_tick:
            yield Transfer("all-reduce", ("data", "sequence"), expert_shard, backwards)
        else:
            shard += expert_shard
        yield Transfer("all-reduce", ("sequence",), shard, backwards)
        yield Transfer("all-reduce", ("data",), shard * layers, self._ticks if is_each_tick else 1)

    def _of_whole_layers(self, stack: StackShape) -> Iterator[Transfer]:
        devices = self._ways(*self.sizes)
        dense = 4 * stack.weights * self.work.trained_share * math.ceil(stack.depth / devices)
        share = dense + 4 * stack.expert_weights * self.work.trained_share_of_experts * stack.depth / devices
        yield Transfer("all-to-all", ("fsdp",), share, 2)
        yield Transfer("all-to-all", ("tensor",), share, 2)
        yield Transfer("all-gather", ("data", "sequence"), share * self._ways("data", "sequence"), 1)
        yield Transfer("all-gather", ("expert",), dense * self._ways("data", "expert", "sequence"), 1)

    def _of_experts(self, stack: StackShape) -> Iterator[Transfer]:
        """Tokens are gathered, forward and back, and so are their gradients. Results are scattered."""
        runs = self._layer_runs(stack)
        tokens = self.sizes["expert"] * self._tokens(stack.length)
        hidden = tokens * stack.embed * self.work.itemsize
        routes = 4 * tokens * stack.active  # The bytes of their choices, and of their shares.
        forwards = 1 + self._first_passes
        yield Transfer("all-gather", ("expert",), hidden + 2 * routes, runs * (forwards + 1))
        yield Transfer("all-gather", ("expert",), hidden, runs)
        yield Transfer("reduce-scatter", ("expert",), hidden, runs * forwards)
        yield Transfer("reduce-scatter", ("expert",), hidden + routes, runs)

    def _of_activations(self, stack: StackShape) -> Iterator[Transfer]:
        runs = self._layer_runs(stack)
        tokens = self._tokens(stack.length)
        source_tokens = self._tokens(stack.source)
        hidden = tokens * stack.embed * self.work.itemsize
        source = source_tokens * stack.embed * self.work.itemsize
        head = stack.head * self.work.itemsize
        attentions = 2 if stack.source else 1

        # Forward, each branch's output is summed. Back, so is each projection's gradient for its input.
        forward = attentions + 1
        backward = attentions + (1 if stack.experts else stack.mlp_inputs)
        if self._kv_shards(stack) == self.sizes["tensor"]:
            backward += 2
        else:
            yield Transfer("all-reduce", ("tensor",), tokens * stack.kv_heads * head, 2 * runs)
        recomputed = forward - 1 if self.remat == "full" else 0
        recomputed += self._first_passes * forward
        yield Transfer("all-reduce", ("tensor",), hidden, runs * (forward + backward + recomputed))
        yield Transfer("all-reduce", ("tensor",), source, runs * 2 * (attentions - 1))

        # Queries and outputs, and keys and values, go from a split sequence to split heads.
        ways = self._ways("tensor", "sequence")
        kv_share = stack.kv_heads * kv_repeats(stack.heads, stack.kv_heads, ways) / stack.heads
        mean_tokens = (tokens * (attentions + kv_share) + source_tokens) / 2
        vectors = mean_tokens * self._heads(stack) * self.sizes["sequence"] * head
        exchanges = (8 if self.remat == "none" else 12) + 4 * self._first_passes
        yield Transfer("all-to-all", ("sequence",), vectors, runs * exchanges)

        yield Transfer("collective-permute", ("stage",), hidden + source, 2 * self._ticks)
        yield Transfer("all-reduce", ("stage",), (hidden + source) * self.microbatches, 4)

    def _of_embeddings_and_head(self) -> Iterator[Transfer]:
        work = self.work
        embed = work.stacks[0].embed
        passes = self._head_passes
        is_chunked = work.logits == "chunked"
        tables = work.weights[VOCAB, "embed"] / (work.vocab * embed)
        yield Transfer("all-gather", ("fsdp",), self._table, tables)

        uses = len(work.stacks) + (1 if work.logits else 0)
        gradient = self._table if work.trains_tables else 0
        axes: tuple[str, ...] = ("stage", "fsdp", "expert", "sequence")
        if self._ticks == 1:  # Then replicas too reduce each use of a table by itself.
            axes += ("data",)
        else:
            outside_layers = {dims: count for dims, count in work.trained.items() if LAYER not in dims}
            yield Transfer("all-reduce", ("data",), 4 * self._per_device(outside_layers), 1)
        yield Transfer("all-reduce", axes, gradient, passes * uses)
        if self._ways(*axes) > self.sizes["sequence"]:
            reduced_along_length_first = uses - 1 if is_chunked else uses
            yield Transfer("all-reduce", ("sequence",), gradient, passes * reduced_along_length_first)

        length = sum(stack.length for stack in work.stacks) / self.sizes["sequence"]
        embedded = self._head_rows * length * embed * 4
        read = self._head_rows * self._outputs * embed * work.itemsize if work.logits else 0
        yield Transfer("all-reduce", ("tensor",), embedded + read, passes)

    def _layer_seconds(self, stack: StackShape, rate: float, chip: Chip) -> float:
        tokens = self._tokens(stack.length)
        weights = self._layer_weights(stack)
        scores = self._rows * self._heads(stack) * stack.length * max(stack.length, stack.source)
        on_source = 0.0  # The weights of cross-attention's keys and values.
        if stack.source:
            on_source = 2 * stack.embed * stack.heads * stack.head / self.sizes["tensor"]
            scores *= 2
        products = 2 * (tokens * (weights - on_source) + self._tokens(stack.source) * on_source)
        passes = 4 if self.remat == "full" else 3  # The backward pass counts as two.
        passes += self._first_passes
        flops = (passes - 1 + self.work.trained_share) * products + (passes + 1) * 4 * scores * stack.head
        if stack.experts:
            flops += self._expert_flops(stack)
            weights += self._expert_weights(stack)
        activations = tokens * self._per_token(stack.saved["none"])
        traffic = 2 * passes * activations + 12 * (passes + 1) * scores + 6 * self.work.itemsize * weights
        return flops / rate + traffic / chip.bandwidth

    def _expert_flops(self, stack: StackShape) -> float:
        """With an even load. The products into the experts are recomputed where they are not saved."""
        active_weights = stack.expert_weights * stack.active / stack.experts / self.sizes["tensor"]
        is_recomputed = self.sizes["expert"] > 1 or self.remat == "full"
        passes = 2 + self._first_passes + self.work.trained_share_of_experts + is_recomputed * 2 / 3
        return passes * 2 * self._tokens(stack.length) * active_weights
