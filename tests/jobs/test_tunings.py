"""A GPU's choices change no result beyond rounding."""

import numpy as np
import pytest
from helpers import small_job

from meshloom.mesh.tuning import TUNINGS


@pytest.mark.system
def test_a_step_tuned_for_a_gpu_is_the_same_step(corpus, monkeypatch):
    def first_step():
        job = small_job(corpus, {})
        return next(job.trainer().steps(job.initial_state(), job.batches, until=1)).metrics

    expected = first_step()
    monkeypatch.setitem(TUNINGS, "cpu", TUNINGS["gpu"])
    found = first_step()
    for name in ("loss", "accuracy", "grad_norm"):
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-5, err_msg=name)
