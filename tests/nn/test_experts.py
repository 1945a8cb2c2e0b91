"""The layer of experts, against NumPy in 64 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import meshloom as ml
from meshloom.nn.context import Context
from meshloom.nn.experts.grouped import grouped_product
from meshloom.nn.experts.layer import Experts

EXPERTS, ACTIVE, EMBED, MLP = 4, 2, 6, 10
SHAPES = {
    "x": (3, 23, EMBED),  # No mesh divides it.
    "router": (EMBED, EXPERTS),
    "gate": (EXPERTS, EMBED, MLP),
    "up": (EXPERTS, EMBED, MLP),
    "down": (EXPERTS, MLP, EMBED),
}
IS_REAL = np.arange(23)[None] < np.array([[23], [0], [17]])
# What each expert's logit gains.
LOADS = {"even": [0, 0, 0, 0], "one idle": [0, -30, 0, 0], "all on the last two": [0, 0, 12, 12]}


def drawn(seed):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape) / 2 for name, shape in SHAPES.items()}


def in_numpy(arrays, *, normalize):
    """The output and the router's sums, a token at a time."""
    y = np.zeros(SHAPES["x"])
    counts, probabilities, squares = np.zeros(EXPERTS), np.zeros(EXPERTS), 0
    for at in zip(*np.nonzero(IS_REAL), strict=True):
        x = arrays["x"][at]
        exponentials = np.exp(x @ arrays["router"])
        chosen = np.argsort(-exponentials)[:ACTIVE]
        total = exponentials[chosen].sum() if normalize else exponentials.sum()
        for expert in chosen:
            gate = x @ arrays["gate"][expert]
            hidden = gate / (1 + np.exp(-gate)) * (x @ arrays["up"][expert])
            y[at] += exponentials[expert] / total * hidden @ arrays["down"][expert]
        counts[chosen] += 1
        probabilities += exponentials / exponentials.sum()
        squares += np.log(exponentials.sum()) ** 2
    return y, counts, probabilities, squares


def scalar(y, probabilities, squares):
    return (y * drawn(1)["x"]).sum() + probabilities @ np.arange(EXPERTS) + squares / 100


def layer_of(arrays, *, normalize):
    dims = {
        "router": "embed router_logit",
        "gate": "routed_expert embed mlp",
        "up": "routed_expert embed mlp",
        "down": "routed_expert mlp embed",
    }
    params = {name: ml.Param(arrays[name], tuple(text.split())) for name, text in dims.items()}
    return Experts(**params, active=ACTIVE, activation="silu", normalize=normalize)


@pytest.mark.parametrize(
    ("mesh", "normalize"),
    [
        ("data=1", False),
        ("expert=2", True),
        pytest.param("data=1", True, marks=pytest.mark.exhaustive),
        pytest.param("expert=4,tensor=2", False, marks=pytest.mark.exhaustive),
        pytest.param("fsdp=2,expert=2,sequence=2", True, marks=pytest.mark.exhaustive),
    ],
)
def test_values_and_gradients_are_those_of_numpy_however_uneven_the_load(mesh, normalize):
    ctx = Context(ml.Layout(mesh, devices=ml.Layout(mesh).size))

    def forward(arrays):
        y, sums = layer_of(arrays, normalize=normalize)(arrays["x"], jnp.asarray(IS_REAL), ctx)
        return scalar(y, sums.probabilities, sums.squared_log_normalizers), (y, *jax.tree.leaves(sums))

    def moved(arrays, name, step):
        y, _, *sums = in_numpy(arrays | {name: arrays[name] + step}, normalize=normalize)
        return scalar(y, *sums)

    gradient = jax.jit(jax.grad(forward, has_aux=True))
    for load, bias in LOADS.items():
        arrays = drawn(0)
        arrays["x"][..., 0] = 1
        arrays["router"][0] = bias
        grads, outputs = gradient(arrays)
        for actual, expected in zip(outputs, in_numpy(arrays, normalize=normalize), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, err_msg=load)
        for name, direction in drawn(2).items():
            slope = (moved(arrays, name, 1e-7 * direction) - moved(arrays, name, -1e-7 * direction)) / 2e-7
            assert (grads[name] * direction).sum() == pytest.approx(slope, rel=1e-4), (load, name)
        is_idle = np.asarray(outputs[1]) == 0
        assert is_idle.sum() == list(LOADS).index(load)
        assert not np.asarray(grads["up"])[is_idle].any()
        assert not np.asarray(grads["x"])[~IS_REAL].any()


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.exhaustive)])
def test_a_grouped_product_reads_no_matrix_of_an_empty_group_and_no_row_after_the_last(dtype):
    random = np.random.default_rng(0)
    x, dy, matrices = (random.integers(-2, 3, size) * 1.0 for size in [(130, 3), (130, 5), (4, 3, 5)])

    @jax.jit
    def product(x, matrices, sizes):
        y, backward = jax.vjp(lambda *both: grouped_product(*both, sizes), x, matrices)
        return y, *backward(jnp.asarray(dy, dtype))

    for sizes in np.array([[1, 0, 77, 31], [0, 0, 0, 130], [127, 1, 1, 1], [0, 0, 0, 0]]):
        is_member = np.repeat(np.eye(5)[:, :4], [*sizes, 130 - sizes.sum()], axis=0)
        expected = (
            np.einsum("rg,ri,gio->ro", is_member, x, matrices),
            np.einsum("rg,ro,gio->ri", is_member, dy, matrices),
            np.einsum("rg,ri,ro->gio", is_member, x, dy),
        )
        poisoned_x = np.where(is_member.any(axis=1)[:, None], x, np.nan)
        poisoned_matrices = np.where(sizes[:, None, None] > 0, matrices, np.nan)
        actual = product(jnp.asarray(poisoned_x, dtype), jnp.asarray(poisoned_matrices, dtype), sizes)
        for ours, theirs in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(np.asarray(ours, np.float64), theirs)


def test_a_few_rows_in_bfloat16_copy_only_one_matrix_at_a_time():
    x, matrices = jnp.zeros((2, 64), jnp.bfloat16), jnp.zeros((32, 64, 64), jnp.bfloat16)
    program = jax.jit(grouped_product).lower(x, matrices, jnp.zeros(32, int)).compile()
    assert program.memory_analysis().temp_size_in_bytes < matrices.nbytes / 4
