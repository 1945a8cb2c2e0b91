"""Weights go from their shards to their devices, and the host never holds the model."""

import tracemalloc

import jax
import numpy as np
from helpers import share_on_fullest_device
from peers import make, torch

from meshloom.jobs.pretrained import open_pretrained
from meshloom.jobs.weights import find_weights
from meshloom.mesh.layout import Layout
from meshloom.mesh.placement import padded_shapes, to_host


def test_the_host_copies_one_devices_part_of_one_weight_at_a_time(tmp_path, monkeypatch):
    theirs = make("Llama", "ForCausalLM", tmp_path / "whole", hidden_size=64, intermediate_size=4096)
    theirs.to(torch.bfloat16).save_pretrained(tmp_path / "shards", max_shard_size="1MB")
    pretrained = open_pretrained(str(tmp_path / "shards"))
    layout = Layout("fsdp=4,tensor=2")
    like = padded_shapes(layout, pretrained.model.abstract(pretrained.head))
    weights = find_weights(pretrained, pretrained.model, like, pretrained.head, complete=True)
    # A CPU device would keep NumPy's memory. An accelerator has its own, which like a copy's is not traced.
    put = jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda *both: put(*both).copy())
    weights.load(layout)  # Compiles the copies.

    tracemalloc.start()
    params = weights.load(layout)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    up = params["body.stack.blocks.mlp.up.weight"]
    assert peak < up.value.nbytes / 2
    assert share_on_fullest_device([up]) == 1 / 8
    expected = theirs.model.layers[1].mlp.up_proj.weight.detach().float().T
    np.testing.assert_array_equal(to_host(layout, up)[1], expected)
