"""Promise 3, of the arrays: all are in a checkpoint wherever it lies, and only the needed are read."""

import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import assert_same_trees, saved_steps, small_job
from hypothesis import example, given, settings
from hypothesis import strategies as st

import meshloom as ml
from meshloom.mesh.param import named_arrays, named_params
from meshloom.mesh.placement import to_host
from meshloom.rundir import arrays, checkpoints
from meshloom.rundir.directory import RunDirectory

NAMES = st.text("\\%*?[]{}:#&'\" \t\n~$é.-a", min_size=1, max_size=8).filter(lambda name: name.strip("."))


@pytest.mark.system
@settings(max_examples=4)
@given(NAMES)
@example("a\\b")
@example("x.__lock")
def test_a_run_in_a_folder_of_any_name_stays_inside_it_and_resumes(name):
    with tempfile.TemporaryDirectory() as parent:
        out = Path(parent, name)
        paused = ml.run(ml.recipes.toy(steps=2, devices=1, out=out), stop_after=1)
        assert list(Path(parent).iterdir()) == [out]
        assert_same_trees(ml.resume(out, stop_after=1).state.model, paused.state.model)


@pytest.mark.parametrize("lost", ["0.0", ".zarray"])
def test_a_checkpoint_that_lacks_a_file_is_not_committed(unbroken, tmp_path, monkeypatch, lost):
    def start_writing(folder, *arguments, start=arrays.start_writing, **options):
        wait = start(folder, *arguments, **options)
        return lambda: (wait(), (folder / "model.encoder.words" / lost).unlink())

    monkeypatch.setattr(arrays, "start_writing", start_writing)
    copy = shutil.copytree(unbroken, tmp_path / "copy")
    with pytest.raises(ml.RunError, match=f"Saving step 7 .*model.encoder.words/{lost}"):
        ml.resume(f"{copy}@6")
    assert saved_steps(copy)[-1] == 6


def test_chunks_that_no_mesh_lines_up_with_are_read_as_orbax_reads_them(
    corpus, unbroken, tmp_path, monkeypatch
):
    monkeypatch.setattr(arrays, "_CHUNK_BYTES", 3000)
    copy = shutil.copytree(unbroken, tmp_path / "copy")
    ml.resume(f"{copy}@6")
    assert len(list((copy / "checkpoints/7/model.encoder.words").iterdir())) > 8
    job = small_job(corpus, {"execution.mesh": "fsdp=2,tensor=4"})
    state, _ = RunDirectory(copy).from_checkpoint(lambda saved: saved.read(job.abstract_state(), job.layout))
    names = named_arrays(state)
    as_numpy = dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray))
    expected = ocp.PyTreeCheckpointer().restore(copy / "checkpoints/7", restore_args=as_numpy)
    for name, param in named_params(state).items():
        np.testing.assert_array_equal(to_host(job.layout, param), expected[name])
    words = state.model.encoder.words.value
    assert {shard.data.shape for shard in words.addressable_shards} == {(33, 16)}
    # Gathering leaves no whole copy behind, as it would for every weight of an export.
    assert all(x._npy_value is None for x in jax.tree.leaves(state))
    assert not np.asarray(words)[131].any()


def test_a_model_is_read_without_its_optimizer_state(unbroken, monkeypatch):
    read = []
    checked_read = checkpoints.CheckedFiles.read
    monkeypatch.setattr(
        checkpoints.CheckedFiles, "read", lambda files, name: read.append(name) or checked_read(files, name)
    )
    ml.load(unbroken, devices=1)
    assert {name.partition(".")[0] for name in read if "/" in name} == {"model"}
    assert len(read) == len(set(read))


def test_a_weight_without_elements_is_refused_where_the_checkpoint_has_some(unbroken):
    empty = ml.Param(jax.ShapeDtypeStruct((0, 32), np.float32), ("positions", "embed"))
    like = {"model": {"encoder": {"words": empty}}}
    with pytest.raises(ml.InputError, match=r"model.encoder.words is \(131, 32\), and not \(0, 32\)"):
        RunDirectory(unbroken).from_checkpoint(lambda saved: saved.read(like, ml.Layout("data=1")))
