"""cuDNN's own kernel against NumPy, on every kind of spec that it takes."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from nn.test_attention import HEADS, SPECS, cases, in_numpy, make_spec

from meshloom.mesh.layout import OneDevice
from meshloom.nn.attention.kernels import KERNELS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("dtype", "head", "tolerance"), [("bfloat16", 64, 0.02), ("float16", 128, 0.004)])
@pytest.mark.parametrize("name", [name for backend, name in cases() if backend == "cudnn"])
def test_values_and_gradients_are_numpys(name, dtype, head, tolerance):
    length, options = SPECS[name]
    spec = make_spec(length, **options)
    random = np.random.default_rng(0)
    q, dout = random.normal(size=(2, *spec.queries.ids.shape, HEADS, head))
    k, v = random.normal(size=(2, 2, HEADS // spec.group_size, length, head))
    is_real = np.asarray(spec.queries.ids > 0)[..., None, None]  # What padding gets is up to the back end.
    rounded = [x.astype(jnp.dtype(dtype)) for x in (q / head**0.5, k, v, dout * is_real)]

    def attend(q, k, v, bias):
        return KERNELS["cudnn"](q, k, v, replace(spec, bias=bias), OneDevice())

    @jax.jit
    def ours(q, k, v, dout):
        out, vjp = jax.vjp(attend, q, k, v, spec.bias)
        return jax.tree.leaves((out, vjp(dout)))

    out, *grads = (np.asarray(x).astype(float) for x in ours(*rounded))
    expected_out, *expected = in_numpy(*(x.astype(float) for x in rounded), spec)
    for found, wanted in zip([out * is_real, *grads], [expected_out * is_real, *expected], strict=True):
        np.testing.assert_allclose(found, wanted, atol=tolerance * np.abs(wanted).max())
