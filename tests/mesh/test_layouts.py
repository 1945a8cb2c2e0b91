"""What each layout compiles to, and which meshes are refused."""

import functools
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import share_on_fullest_device, small_job

import meshloom as ml
from meshloom.mesh import devices, layout
from meshloom.mesh.placement import check_mesh

COLLECTIVE = r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("


@functools.cache
def compiled(corpus, mesh, microbatches=1):
    # Sizes that nothing else in the program has, so that a shape tells what an array is.
    settings = {
        "model.layers": 7,
        "model.mlp": 88,
        "execution.mesh": mesh,
        "execution.microbatches": microbatches,
    }
    job = small_job(corpus, settings)
    trainer = job.trainer()
    return trainer.compile(job.initial_state(), trainer.feed([job.batches[0]]))


def collectives(text):
    return {kind for _, kind in re.findall(COLLECTIVE, text)}


def test_data_parallelism_reduces_gradients_once_a_step_however_many_microbatches(corpus):
    text = compiled(corpus, "data=4", 3).as_text()
    assert collectives(text) == {"all-reduce"}
    loops, entry = text.split("\nENTRY ")
    assert not re.findall(COLLECTIVE, loops)
    assert any("[7,32,88]" in shapes for shapes, _ in re.findall(COLLECTIVE, entry))


@pytest.mark.parametrize(("mesh", "microbatches"), [("data=2", 1), ("data=2,stage=2", 3)])
def test_nor_do_chunks_of_logits_or_a_pipelines_ticks_add_to_that(mesh, microbatches):
    config = ml.recipes.lm(size="tiny", batch=6 * 256, length=128, mesh=mesh, microbatches=microbatches)
    report = ml.explain(config.override({"optimizer.name": "sgd"}))
    sent = [each for each in report["collectives"] if "data" in each["axis"]]
    assert {each["kind"] for each in sent} == {"all-reduce"}
    # The words are tied, and the gradients of their two uses may go separately.
    once = report["parameter_bytes_per_device"]
    assert once <= sum(each["bytes"] for each in sent) <= once + 4 * 4096 * 128 + 100


def test_the_compilers_warning_that_other_tests_watch_for_can_be_seen(capfd):
    layout = ml.Layout("x=2,y=2,z=2", rules="both=x+y,other=z")
    x = jax.device_put(np.ones((8, 8, 8), np.float32), layout.sharding(["x"]))
    jax.jit(lambda x: layout.constrain(layout.constrain(2 * x, "x") + 1, "_ both")).lower(x).compile()
    assert "rematerialization" in capfd.readouterr().err.lower()


def test_a_split_vocabulary_is_never_whole_on_a_device(corpus):
    text = compiled(corpus, "tensor=2").as_text()
    assert collectives(text) == {"all-reduce"}
    assert re.search(r"f32\[\d+,5,66\]", text), "half of the padded logits"
    assert not re.search(r"f32\[[\d,]*\b13[12]\b", text)


def test_fsdp_gathers_weights_a_layer_at_a_time_and_leaves_activations_in_place(corpus):
    text = compiled(corpus, "fsdp=4").as_text()
    assert collectives(text) - {"reduce-scatter"} == {"all-gather", "all-reduce"}
    assert "f32[7,8,88]" in text
    assert not re.search(r"f32\[7,(32,88|88,32)\]", text)


def test_the_step_reuses_the_memory_of_the_state(corpus):
    memory = compiled(corpus, "fsdp=4").memory_analysis()
    assert memory.alias_size_in_bytes > 0.95 * memory.output_size_in_bytes


def test_fsdp_4_leaves_under_30_percent_of_the_tiny_recipe_on_each_device(corpus):
    shape = {"model.embed": 128, "model.heads": 2, "model.mlp": 512, "model.vocab": 30_522}
    state = small_job(corpus, shape | {"execution.mesh": "fsdp=4"}).initial_state()
    assert share_on_fullest_device((state.model, state.optimizer_state)) <= 0.3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"execution.mesh": "tensor=8"}, "splits 'heads' 8 ways.* size of 4 .*Try --mesh data=2,tensor=4."),
        ({"execution.mesh": "fsdp=6"}, "splits 'embed' 6 ways.* size of 32 .*Try --mesh data=3,fsdp=2."),
        (
            {"execution.mesh": "data=2,tensor=2", "execution.devices": 8},
            "needs 4 devices, and there are 8.*data=4,tensor=2",
        ),
        ({"execution.mesh": "data=16"}, "needs 16 devices, but JAX has already started with 8"),
        ({"execution.mesh": "tenser=2"}, "Did you mean 'tensor'"),
        ({"execution.mesh": "data=0"}, "Write it like"),
        ({"execution.mesh": "data=2,data=2"}, "twice"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused_with_one_that_does(corpus, settings, message):
    with pytest.raises(ml.InputError, match=message):
        small_job(corpus, settings)


def test_on_accelerators_the_mesh_must_use_the_hardware(monkeypatch):
    monkeypatch.setattr(devices, "on_accelerator", lambda: True)
    with pytest.raises(ml.InputError, match=r"needs 2 devices, and there are 8. Try --mesh data=4,fsdp=2"):
        check_mesh(
            ml.Layout("fsdp=2"),
        )
    with pytest.raises(ml.InputError, match="--devices is 4, but this hardware has 8"):
        check_mesh(
            ml.Layout(devices=4),
        )


def test_without_a_mesh_all_devices_do_data_parallelism():
    assert ml.Layout().sizes == {
        "data": jax.device_count(),
        "stage": 1,
        "fsdp": 1,
        "expert": 1,
        "sequence": 1,
        "tensor": 1,
    }


def test_the_expert_axis_splits_the_batch_unless_a_rule_makes_it_the_users_own():
    assert ml.Layout("data=2,expert=4").batch_shards == 8
    assert ml.Layout("data=2,expert=4", rules="experts=expert").batch_shards == 2


def test_only_the_mesh_package_knows_of_sharding():
    mesh = Path(layout.__file__).parent
    files = [file for file in mesh.parent.rglob("*.py") if "jax.sharding" in file.read_text()]
    assert {file.relative_to(mesh.parent).parts[0] for file in files} == {"mesh"}


def test_the_methods_that_a_layout_was_released_with_still_work():
    layout = ml.Layout("data=2,tensor=2")
    values = np.arange(12.0).reshape(3, 4)
    padded = layout.pad(ml.Param(jax.numpy.asarray(values), ("vocab", "embed")))
    placed = layout.place(values, padded)
    assert placed.value.addressable_shards[0].data.shape == (2, 4)
    assert placed.value.sharding == layout.storage(padded).value
    np.testing.assert_array_equal(layout.fetch(placed), values)
    assert (layout.bytes_held(placed), layout.stored_axes(placed)) == (32, [("tensor",), ()])
    assert (layout.splitting(placed), layout.idle_axes(placed)) == ({"tensor"}, ["data"])
    assert (layout.has_pipeline, layout.own_shards, len(layout.own_devices)) == (False, (0, 1), 4)
    assert layout.place_batch(values.T, axis=0).addressable_shards[0].data.shape == (2, 3)
    assert layout.one_device().device_mesh.size == 1
