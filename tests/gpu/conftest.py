import jax
import pytest


@pytest.fixture(autouse=True)
def gpus():
    """How many there are. These tests run only when they are asked for, so having none is a failure."""
    assert jax.default_backend() == "gpu", "JAX finds no GPU. `meshloom doctor` says why."
    with jax.numpy_rank_promotion("allow"):  # JAX's code around the kernel relies on it.
        yield jax.device_count()
