"""Sums in one order over replicas, and programs that no count of threads changes."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshloom import InputError, Layout, Param
from meshloom.mesh.compiler import jit_on
from meshloom.mesh.exact import ordered_sum, threads
from meshloom.mesh.exact.ordered_sum import OrderedSum
from meshloom.mesh.exact.replicas import Replicas
from meshloom.mesh.placement import stored_shardings

TERMS = 9


def term(number):
    """Of sizes so unlike that any other order of adding shows."""
    random = np.random.default_rng(number)
    matrix = random.normal(size=(12, 10)) * 10.0 ** random.integers(-3, 4, (12, 10))
    matrix[0] *= 1e-25
    return {
        "w": Param(matrix.astype("float32"), ("embed", "mlp")),
        "v": np.full((3, 7), number, "float32"),
        "x": np.full(5, -number, "float32"),
        "count": np.int32(number),
        "loss": np.float32(number),
    }


@pytest.mark.parametrize("mesh", ["data=1", "data=3", "data=7", "data=2,fsdp=2,tensor=2"])
def test_terms_are_added_as_a_loop_adds_them(mesh, monkeypatch):
    monkeypatch.setattr(ordered_sum, "_BUNDLE", 30)  # The matrix goes alone, between others that are bundled.
    replicas = Replicas(Layout(mesh))
    total = OrderedSum(replicas, jax.eval_shape(lambda: term(0)))
    for start in range(0, TERMS, replicas.count):
        count = min(replicas.count, TERMS - start)
        terms = {n: term(start + n) for n in range(count)}
        total.add(
            {n: jax.device_put(x, stored_shardings(replicas.local[n], x)) for n, x in terms.items()},
            count=count,
        )
    matrices = [term(number)["w"].value for number in range(TERMS)]
    expected = functools.reduce(np.add, matrices)
    assert (expected != functools.reduce(np.add, matrices[::-1])).any()
    results = total.result()
    assert len(results) == replicas.count
    for number, each in results.items():
        np.testing.assert_array_equal(each["w"].value, expected)
        assert each["count"] == each["loss"] == sum(range(TERMS))
        np.testing.assert_array_equal(each["v"], np.full((3, 7), each["loss"]))
        np.testing.assert_array_equal(each["x"], np.full(5, -each["loss"]))
        assert each["w"].value.devices() == set(replicas.local[number].open())


def test_each_replica_gathers_what_fsdp_has_split_and_keeps_its_own_axes():
    layout = Layout("fsdp=4,tensor=2")
    replicas = Replicas(layout)
    stored = jax.device_put(term(0), stored_shardings(layout, term(0)))
    copies = replicas.gather(stored)
    assert [each["w"].value.addressable_shards[0].data.shape for each in copies.values()] == [(12, 5)] * 4
    again = replicas.scatter(copies)["w"].value
    assert again.addressable_shards[0].data.shape == (3, 5)
    np.testing.assert_array_equal(again, term(0)["w"].value)


def test_a_vocabulary_that_is_padded_for_the_replicas_is_refused():
    with pytest.raises(InputError, match="cannot also split `vocab`"):
        Replicas(Layout("fsdp=2", rules="vocab=fsdp"))


def test_products_and_sums_keep_their_values_wherever_they_are_nested():
    a, b = np.random.default_rng(0).normal(size=(2, 3, 4, 5)).astype("float32")
    every_axes = [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2), ()]

    def function(a, b):
        product = jax.lax.cond(
            a[0, 0, 0] < 99, lambda: jnp.einsum("gse,gsv->veg", a, b), lambda: jnp.zeros((5, 5, 3))
        )
        _, scanned = jax.lax.scan(lambda _, pair: (None, jnp.einsum("se,sv->ev", *pair)), None, (a, b))
        return product, scanned, [a.sum(axes) for axes in every_axes]

    program = jit_on(Replicas(Layout("data=2")).first, function)
    product, scanned, sums = program(a, b)
    np.testing.assert_allclose(product, np.einsum("gse,gsv->veg", a, b), atol=1e-5)
    np.testing.assert_allclose(scanned, np.einsum("gse,gsv->gev", a, b), atol=1e-5)
    for axes, found in zip(every_axes, sums, strict=True):
        np.testing.assert_allclose(found, a.sum(axes), atol=1e-5)
    assert " dot_general" not in str(program.trace(a, b).jaxpr)


def test_a_convolution_gets_a_warning(caplog):
    threads._warn_of_convolutions.cache_clear()
    jit_on(Replicas(Layout("data=1")).first, jnp.convolve)(jnp.ones(4), jnp.ones(2))
    assert "the same PJRT_NPROC" in caplog.text


LONG_SUMS = """
import hashlib, jax, jax.numpy as jnp, numpy as np
from meshloom import Layout
from meshloom.mesh.compiler import jit_on
from meshloom.mesh.exact.replicas import Replicas

def function(w, x):
    sums = x.sum(), x.sum(0), x.reshape(4, -1).sum(1), x.reshape(4, 7500, -1).sum()
    return jax.grad(lambda w: jnp.tanh(x @ w).sum())(w), *sums

random = np.random.default_rng(0)
arguments = [random.standard_normal(shape, np.float32) for shape in ((64, 64), (30_000, 64))]
for layout in (Layout(), Replicas(Layout()).first):
    results = jit_on(layout, function)(*arguments)
    print(hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in results)).hexdigest())
"""


@pytest.mark.system
def test_long_sums_have_the_same_bits_on_any_number_of_threads():
    def hashes(count):
        env = os.environ | {"PJRT_NPROC": str(count), "XLA_FLAGS": ""}
        return subprocess.check_output([sys.executable, "-c", LONG_SUMS], env=env, text=True).split()

    ordinary, exact = zip(*map(hashes, (1, 2, 21)), strict=True)
    assert len(set(exact)) == 1
    assert len(set(ordinary)) > 1, "XLA no longer needs the rewriting, or this no longer tests it"
