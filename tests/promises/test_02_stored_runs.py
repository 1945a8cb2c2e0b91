"""Promise 2 across releases: what an earlier one stored goes on as it began."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from fixtures.make_runs import PAUSED_AFTER, RUNS, Own, config_of, first_weights
from helpers import losses, share_on_fullest_device, status_of

import meshloom as ml

FIXTURES = Path(__file__).parents[1] / "fixtures"


def unpack(archive, folder, monkeypatch):
    with tarfile.open(FIXTURES / archive) as stored:
        stored.extractall(folder, filter="data")
    monkeypatch.chdir(folder)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_a_run_of_format_1_resumes_on_another_mesh(name, tmp_path, monkeypatch):
    expected = unpack("runs-format-1.tar.xz", tmp_path, monkeypatch)[name]
    run = tmp_path / "runs" / name
    assert status_of(run)["step"] == PAUSED_AFTER
    problem = Own() if name == "own" else None
    state = ml.resume(run, set={"execution.mesh": "data=2,tensor=2"}, problem=problem).state
    np.testing.assert_allclose(losses(run), expected["losses"], rtol=1e-4)
    assert len(state.step.devices()) == 4
    assert name in ("toy", "own") or share_on_fullest_device(state.model) < 0.8


@pytest.mark.parametrize("name", RUNS)
def test_a_new_run_starts_from_the_weights_that_it_did_in_format_1(name, tmp_path, monkeypatch):
    expected = unpack("runs-format-1.tar.xz", tmp_path, monkeypatch)[name]
    assert first_weights(config_of(name), tmp_path / "export") == pytest.approx(expected["weights"], abs=1e-4)
