import threading

import jax
import pytest
from labelled import tiny_config

import meshloom as ml


@pytest.mark.system
@pytest.mark.parametrize("exact", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_only_the_thread_that_runs_programs_copies_to_the_devices(labelled, tmp_path, monkeypatch, exact):
    """On a GPU, a copy from another thread fails a program's first run."""
    threads = set()
    device_put = jax.device_put

    def recorded(*arguments, **options):
        threads.add(threading.current_thread())
        return device_put(*arguments, **options)

    monkeypatch.setattr(jax, "device_put", recorded)
    settings = {"train.steps": 2, "train.exact": exact, "eval.data": labelled / "text.txt", "model.layers": 1}
    ml.run(tiny_config(labelled, "lm", settings, out=tmp_path))
    assert threads == {threading.current_thread()}
