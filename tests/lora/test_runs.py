"""A run with LoRA: what it trains and stores, its base, and its settings."""

import json
import re
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import exported, losses, small_config
from labelled import tiny_config

import meshloom as ml
from meshloom.jobs.task_job import task_job
from meshloom.mesh.param import named_arrays, named_params

LORA = {"lora.rank": 2, "lora.dropout": 0.1, "train.steps": 4, "optimizer.lr": 0.01}


@pytest.fixture(scope="module")
def original(labelled, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    job = task_job(tiny_config(labelled, "completions"))
    job.export(job.initial_state().model, folder)
    return folder


@pytest.fixture(scope="module")
def finished(labelled, original, tmp_path_factory):
    settings = LORA | {"checkpoint.every": 2, "out": tmp_path_factory.mktemp("lora")}
    return ml.run(tiny_config(labelled, "completions", settings, init=original))


def tensors_of(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


def test_the_base_has_no_optimizer_state_and_is_in_no_checkpoint(finished, original):
    statistics = [name for name, x in named_arrays(finished.state.optimizer_state).items() if x.ndim]
    saved = [x.name for x in (finished.out / "checkpoints/4").iterdir() if x.name.startswith("model.")]
    assert len(saved) == 10  # GPT-2's queries, keys and values have one A.
    assert len(statistics) == 20
    assert all(".lora_" in name for name in statistics + saved)
    assert not (finished.out / "base").exists()
    before, after = tensors_of(original), tensors_of(finished.out / "export")
    ranks = {
        name: np.linalg.matrix_rank(np.atleast_2d(after[name] - x), tol=1e-5) for name, x in before.items()
    }
    assert ranks == {name: 2 * (".c_" in name and name.endswith("weight")) for name in before}


def test_the_step_computes_no_gradient_of_the_base(labelled, original):
    def products(settings):
        """Those whose result has the shape of a feed-forward's weight, or of the embeddings."""
        job = task_job(tiny_config(labelled, "completions", settings, init=original))
        trainer = job.trainer()
        program = jax.jit(trainer.dispatch).lower(job.abstract_state(), trainer.feed([job.batches[0]]))
        return re.findall(
            r"dot_general.*-> tensor<(?:32x64|64x32|1x1x32x283|1x1x283x32)xf32>", program.as_text()
        )

    assert len(products({})) == 3
    assert not products({"lora.rank": 2})


def test_a_resume_reads_the_base_again_and_refuses_another(finished, original, tmp_path, monkeypatch):
    run = shutil.copytree(finished.out, tmp_path / "run")
    moved = shutil.copytree(original, tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    ml.resume(f"{run}@2", set={"lora.base": "moved"})
    monkeypatch.chdir(run)
    np.testing.assert_array_equal(losses(run), losses(finished.out))
    assert exported(run) == exported(finished.out)

    tensors = tensors_of(moved)
    tensors["transformer.wpe.weight"][3, 3] += 1e-6
    safetensors.numpy.save_file(tensors, moved / "model.safetensors")
    for use in (lambda: ml.resume(f"{run}@2"), lambda: ml.load(run), lambda: ml.load(run / "adapter")):
        with pytest.raises(ml.InputError, match=r"moved is not the base that .* was trained on"):
            use()
    assert len(losses(run)) == 4
    shutil.rmtree(moved)
    with pytest.raises(ml.InputError, match=r"cannot be opened.*lora\.base"):
        ml.resume(run)


def test_export_gives_any_steps_adapter_or_its_merged_model(finished, original, tmp_path, cli):
    assert cli("export", finished.out, "--adapter", "--out", tmp_path / "last")[0] == 0
    for file in (finished.out / "adapter").iterdir():
        assert (tmp_path / "last" / file.name).read_bytes() == file.read_bytes(), file.name
    ml.export(f"{finished.out}@2", tmp_path / "early", adapter=True)
    ml.export(f"{finished.out}@2", tmp_path / "merged")
    ml.export(tmp_path / "early", tmp_path / "merged-again")
    np.testing.assert_equal(tensors_of(tmp_path / "merged"), tensors_of(tmp_path / "merged-again"))
    assert (tmp_path / "merged/model.safetensors").read_bytes() != exported(finished.out)
    status, _, error = cli("export", original, "--adapter", "--out", tmp_path / "none")
    assert (status, "has no adapter" in error) == (2, True)


def test_your_own_loop_exports_what_a_run_does(labelled, finished, original, tmp_path):
    loop = ml.Loop(tiny_config(labelled, "completions", LORA, init=original))
    assert len(list(loop)) == 4
    loop.export(tmp_path / "merged")
    loop.export(tmp_path / "adapter", adapter=True)
    for name, tensor in tensors_of(finished.out / "export").items():
        np.testing.assert_allclose(tensors_of(tmp_path / "merged")[name], tensor, atol=1e-6)
    weights = "adapter/adapter_model.safetensors"
    assert (tmp_path / weights).read_bytes() == (finished.out / weights).read_bytes()


def test_a_lora_run_is_a_start_for_more_lora_or_for_full_training(labelled, finished, original, caplog):
    expected = named_params(finished.state.model)
    job = task_job(tiny_config(labelled, "completions", {"lora.rank": 2}, init=finished.out))
    assert job.config.lora.base == str(original)
    for path, param in named_params(job.initial_state().model).items():
        np.testing.assert_array_equal(param.value, expected[path].value)

    job = task_job(tiny_config(labelled, "completions", init=finished.out))
    job.introduce()
    assert "is merged, and all weights train. To train only it, add --lora 2" in caplog.text
    up = "body.stack.blocks.mlp.up"
    a, b, weight = (expected[f"{up}.{name}"].value for name in ("lora_a", "lora_b", "weight"))
    merged = named_params(job.initial_state().model)[f"{up}.weight"].value
    np.testing.assert_allclose(merged, weight + 2 * a @ b, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({}, "float32"),
        ({"train.dtype": "bfloat16"}, "bfloat16"),
        ({"lora.base_dtype": "bfloat16"}, "bfloat16"),
    ],
)
def test_the_base_may_be_in_bfloat16_and_what_trains_is_in_float32(labelled, original, settings, dtype):
    chosen = LORA | settings | {"lora.full": "wpe"}
    params = named_params(
        task_job(tiny_config(labelled, "completions", chosen, init=original)).abstract_state().model
    )
    frozen = {path for path in params if path.endswith((".weight", ".words"))}
    assert {params[path].value.dtype.name for path in frozen} == {dtype}
    assert {params[path].value.dtype.name for path in params.keys() - frozen} == {"float32"}


@pytest.mark.parametrize("settings", [{}, {"lora.full": "h.0.mlp"}])
def test_going_on_with_an_adapter_starts_from_the_model_that_it_makes(labelled, original, tmp_path, settings):
    """With a stack in which some layers have LoRA and others train in full."""
    job = task_job(tiny_config(labelled, "completions", {"lora.rank": 2, "lora.full": "h.1"}, init=original))
    state = job.initial_state()
    trained = jax.tree.map(lambda x: x + 0.1, state.frozen.trainable(state.model))
    job.export_run(state.frozen.merged(state.model, trained), tmp_path / "first")

    job = task_job(
        tiny_config(labelled, "completions", {"lora.rank": 2} | settings, init=tmp_path / "first/adapter")
    )
    job.export_run(job.initial_state().model, tmp_path / "second")
    for name, tensor in tensors_of(tmp_path / "first/export").items():
        np.testing.assert_allclose(
            tensors_of(tmp_path / "second/export")[name], tensor, atol=1e-6, err_msg=name
        )


def test_a_run_without_its_checkpoints_still_counts_as_its_adapter(labelled, finished, original, tmp_path):
    run = shutil.copytree(finished.out, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    assert task_job(tiny_config(labelled, "completions", LORA, init=run)).config.lora.base == str(original)
    ml.export(run, tmp_path / "adapter", adapter=True)
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()


def test_an_adapter_finds_the_base_in_a_run_that_has_moved(finished, original, tmp_path):
    adapter = shutil.copytree(finished.out / "adapter", tmp_path / "run/adapter")
    shutil.copytree(original, tmp_path / "run/base")
    file = adapter / "adapter_config.json"
    file.write_text(file.read_text().replace(str(original), str(tmp_path / "before/base")))
    ml.export(adapter, tmp_path / "merged")
    np.testing.assert_equal(tensors_of(tmp_path / "merged"), tensors_of(finished.out / "export"))


def test_the_default_rate_suits_lora_and_a_given_one_stays(original):
    assert ml.recipes.chat(init=original).optimizer.lr == 2e-5
    assert ml.recipes.chat(init=original, lora=8).optimizer.lr == 2e-4
    assert ml.recipes.chat(init=original, set={"lora.rank": 8}, lr=3e-5).optimizer.lr == 3e-5
    assert ml.recipes.t5_pretrain(lora=8).optimizer.name == "adamw"


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"lora.alpha": 8}, "lora.alpha does nothing without a rank"),
        ({"lora.rank": 0}, "from 1 to 4,096"),
        ({"lora.rank": 2, "lora.targets": "q_proj"}, r"'q_proj' matches none of .*h\.\*\.attn\.c_attn"),
        ({"lora.rank": 2, "lora.targets": "lm_head"}, "can train in full, with lora.full"),
        ({"lora.rank": 2, "lora.full": "ln_f", "train.freeze": "ln_f"}, "with LoRA trains in full"),
        ({"lora.rank": 2, "lora.full": "h"}, "leave no layer for LoRA"),
    ],
)
def test_settings_that_cannot_work_are_refused(labelled, original, settings, problem):
    with pytest.raises(ml.InputError, match=problem):
        task_job(tiny_config(labelled, "completions", settings, init=original))


def test_plan_knows_lora():
    def fits(**options):
        config = ml.recipes.chat(size="llama-8b", length=4096, batch=1, **options)
        return ml.plan(config, "h100:1")["layouts"]

    assert not fits()
    [smallest, *_] = sorted(each["peak_bytes_per_device"] for each in fits(lora=16))
    assert 16e9 < smallest < 40e9


@pytest.mark.exhaustive
@pytest.mark.parametrize("mesh", ["fsdp=2,tensor=2", "data=2,stage=2", "sequence=2,tensor=2"])
@pytest.mark.parametrize(
    "case", ["classify", "qa", "tag", "lm", "translate", "spans", "rag", "bert", "chat", "dpo"]
)
def test_every_recipe_is_the_same_run_on_every_axis(labelled, corpus, case, mesh):
    settings = {"lora.rank": 2, "lora.dropout": 0.2, "optimizer.name": "sgd", "optimizer.lr": 0.1}
    settings |= {"execution.microbatches": 2}
    config = small_config(corpus, settings) if case == "bert" else tiny_config(labelled, case, settings)
    result = ml.verify(config, [mesh], steps=3)
    assert result["same"], json.dumps(result)
