"""Promise 2 across releases: what an earlier one stored goes on as it began."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from fixtures.make_runs import PAUSED_AFTER, RUNS, Own, config_of, first_weights
from helpers import losses, share_on_fullest_device, status_of

import meshloom as ml
from meshloom.inference.loaded_model import LoadedModel
from meshloom.mesh.layout import OneDevice
from meshloom.retrieve.index import Index
from meshloom.retrieve.retriever import Retriever
from meshloom.rundir.directory import RunDirectory
from meshloom.rundir.formats import FORMAT
from meshloom.runs.start import prepare_job
from meshloom.training.exact.fingerprint import as_text, combined, hashes_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = {
    2: ["llama", "seq2seq"],
    3: ["modernbert", "albert", "gemma3", "bart"],
    4: ["multi-label", "prices", "spans"],
    5: ["chat", "dpo", "lora-t5"],
    "5-search": ["embed", "rerank"],
    6: ["exact"],
}
LATER = {name for names in STORED.values() for name in names} - {"seq2seq"}
STORED[1] = [name for name in RUNS if name not in LATER]
CASES = [(number, name) for number, names in STORED.items() for name in names]


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    def expected_of(number):
        with tarfile.open(FIXTURES / f"runs-format-{number}.tar.xz") as stored:
            stored.extractall(tmp_path, filter="data")
        monkeypatch.chdir(tmp_path)
        return json.loads(Path("expected.json").read_text())

    return expected_of


def test_every_format_has_its_fixture(unpack):
    assert {number: list(unpack(number)) for number in [*range(1, FORMAT + 1), "5-search"]} == STORED


@pytest.mark.parametrize(("number", "index_format"), [(1, 1), (3, 2)])
def test_a_stored_index_gives_a_passage_the_vector_that_it_has(unpack, tmp_path, number, index_format):
    unpack(number)
    index = Index.open("index")
    assert index.record.format == index_format
    retriever = Retriever(index, encoder=None, probes=None, layout=OneDevice(), cache=tmp_path)
    scores = index.vectors @ index.vectors[3]
    np.testing.assert_allclose(retriever([index[3].text], 1).scores[0], scores.max(), rtol=1e-4)


@pytest.mark.system
@pytest.mark.parametrize(("number", "name"), [case for case in CASES if case != (6, "exact")])
def test_a_stored_run_resumes_on_another_mesh(unpack, number, name):
    expected = unpack(number)[name]
    run = Path("runs", name)
    assert status_of(run)["step"] == PAUSED_AFTER
    problem = Own() if name == "own" else None
    state = ml.resume(run, set={"execution.mesh": "data=2,tensor=2"}, problem=problem).state
    np.testing.assert_allclose(losses(run), expected["losses"], rtol=1e-4)
    assert len(state.step.devices()) == 4
    assert name in ("toy", "own") or share_on_fullest_device(state.model) < 0.8


@pytest.mark.system
def test_a_stored_exact_run_keeps_its_fingerprint_and_resumes_on_another_mesh(unpack):
    """Its later bits are those of the machine that made it, so here they are only close."""
    expected = unpack(6)["exact"]
    run = Path("runs/exact")
    recorded = RunDirectory(run).checkpoints.record(PAUSED_AFTER).metrics["fingerprint"]
    state = ml.resume(run, set={"execution.mesh": "fsdp=2"}, stop_after=PAUSED_AFTER).state
    assert combined(as_text(hashes_of(state))) == recorded
    assert share_on_fullest_device(state.model) < 0.8
    np.testing.assert_allclose(losses(ml.resume(run).out), expected["losses"], rtol=1e-4)


@pytest.mark.parametrize(("number", "name"), [case for case in CASES if case != (2, "seq2seq")])
def test_a_new_run_starts_from_the_weights_that_the_stored_one_did(unpack, number, name):
    expected = unpack(number)[name]
    assert first_weights(config_of(name), "export") == pytest.approx(expected["weights"], abs=1e-4)


@pytest.mark.system
def test_the_first_command_and_the_stored_config_still_give_the_run_without_a_start_token(unpack):
    expected = unpack(1)["completions"]["losses"]
    where = {"execution.mesh": "data=2,tensor=2"}
    again = config_of("completions").override(where | {"out": "runs/completions"})
    repeated = ml.recipes.lm(config="runs/completions/config.json", out="repeated", set=where)
    for config in (again, repeated):
        np.testing.assert_allclose(losses(ml.run(config).out), expected, rtol=1e-4)

    exported = Path("repeated/export/config.json")
    stated = json.loads(exported.read_text())
    del stated["meshloom"]["task.add_bos"]  # As format 1 wrote it.
    exported.write_text(json.dumps(stated))
    assert LoadedModel(exported.parent, {}).config.task.add_bos is False


@pytest.mark.parametrize(
    ("name", "recipe_defaults"),
    [("bert-pretrain", {}), ("t5-pretrain", {}), ("translate", {"optimizer.adam_defaults": "auto"})],
)
def test_the_first_command_goes_on_with_the_optimizer_that_it_began_with(unpack, name, recipe_defaults):
    unpack(1)
    stored = RunDirectory(Path("runs", name)).config.optimizer
    again = config_of(name).override(recipe_defaults)  # Those of the larger sizes.
    job, _ = prepare_job(again, RunDirectory(Path("runs", name)), on_purpose=False, metric_names=())
    assert job.config.optimizer == stored
    assert (again.optimizer.resolved(6) == stored) == (name == "t5-pretrain")  # A new run would differ.


@pytest.mark.system
def test_a_gated_feed_forward_is_the_same_from_a_checkpoint_of_either_format(unpack):
    def exported(name):
        ml.export(name, out := Path(f"export-{len(list(Path().glob('export-*')))}"))
        return safetensors.numpy.load_file(out / "model.safetensors")

    unpack(1)
    old = exported("runs/seq2seq")
    ml.resume("runs/seq2seq", set={"execution.mesh": "data=2,tensor=2"})
    assert json.loads(Path("runs/seq2seq/config.json").read_text())["format"] == FORMAT
    np.testing.assert_equal(exported(f"runs/seq2seq@{PAUSED_AFTER}"), old)

    new = exported("runs/seq2seq")
    frozen, trained = (f"encoder.block.0.layer.1.DenseReluDense.wi_{n}.weight" for n in (0, 1))
    np.testing.assert_array_equal(new[frozen], old[frozen])
    assert 0 < np.abs(new[trained] - old[trained]).max() < 0.1
