"""The options that XLA is given."""

import logging

import jax
import pytest

from meshloom.mesh.compiler import OVERLAP, compiler_options


@pytest.fixture(autouse=True)
def on_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def test_this_release_of_xla_takes_every_option_for_a_gpu(caplog):
    assert compiler_options(devices=2, deterministic=False) == {}
    overlap = compiler_options(devices=2, deterministic=False, overlap=True)
    assert len(overlap) == len(OVERLAP["gpu"])
    every = compiler_options(devices=2, deterministic=True, overlap=True, training=True, kernel_dropout=True)
    assert len(every) == len(overlap) + 4
    jax.jit(lambda: None).lower().compile(every)
    assert not caplog.records


def test_an_option_that_xla_lacks_is_left_out_with_a_warning(monkeypatch, caplog):
    monkeypatch.setitem(OVERLAP, "gpu", {"xla_gpu_from_another_release": True})
    with caplog.at_level(logging.WARNING, "meshloom"):
        assert compiler_options(devices=2, deterministic=False, overlap=True) == {}
    assert "no option xla_gpu_from_another_release" in caplog.text
