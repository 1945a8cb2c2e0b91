"""Per-token log-probabilities, against the softmax in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import meshloom as ml
from meshloom.mesh.placement import pad_vocab
from meshloom.mesh.tuning import TUNINGS
from meshloom.nn import log_probs
from meshloom.nn.context import Context

RANDOM = np.random.default_rng(0)
HIDDEN = RANDOM.normal(size=(4, 21, 64))
TABLE = RANDOM.normal(size=(131, 64)) / 4
LABELS = RANDOM.integers(131, size=(4, 21))
MASK = RANDOM.random((4, 21)) < 0.7
WEIGHTS = RANDOM.normal(size=(4, 21))  # As a preference loss would give each token.
USES = {
    "loss": (lambda result: result.loss, -1),
    "log_probs": (lambda result: (WEIGHTS * result.log_probs).sum(), WEIGHTS),
    "both": (lambda result: result.loss + (WEIGHTS * result.log_probs).sum(), WEIGHTS - 1),
}


def differentiated(use, mesh):
    ctx = Context(ml.Layout(mesh))

    def objective(hidden, table):
        table = pad_vocab(ctx.layout, ml.Param(table, ("vocab", "embed")))
        result = log_probs.token_log_probs(hidden, table, jnp.asarray(LABELS), jnp.asarray(MASK), ctx)
        return USES[use][0](result), result

    return jax.jit(jax.grad(objective, argnums=(0, 1), has_aux=True))


@pytest.mark.parametrize(
    ("use", "mesh", "device"),
    [
        ("loss", "data=1", "cpu"),
        ("log_probs", "data=2,tensor=2", "cpu"),
        ("both", "sequence=2", "cpu"),
        ("both", "fsdp=2", "gpu"),
        ("loss", "tensor=2", "gpu"),
    ],
)
def test_values_and_gradients_in_chunks_are_numpys(use, mesh, device, monkeypatch):
    monkeypatch.setitem(TUNINGS, "cpu", TUNINGS[device])
    monkeypatch.setattr(log_probs, "LOGITS_AT_ONCE", 2000)
    (dhidden, dtable), result = differentiated(use, mesh)(HIDDEN, TABLE)

    all_log_probs = scipy.special.log_softmax(HIDDEN @ TABLE.T, axis=-1)
    is_label = np.eye(131)[LABELS]
    expected = (all_log_probs * is_label).sum(axis=-1) * MASK
    dlogits = (USES[use][1] * MASK)[..., None] * (is_label - np.exp(all_log_probs))
    np.testing.assert_allclose(result.log_probs, expected, atol=1e-5)
    np.testing.assert_array_equal(result.is_top, MASK & (all_log_probs.argmax(axis=-1) == LABELS))
    assert result.loss == pytest.approx(-expected.sum(), rel=1e-5)
    np.testing.assert_allclose(dhidden, dlogits @ TABLE, atol=1e-5)
    np.testing.assert_allclose(dtable, np.einsum("bsv,bse->ve", dlogits, HIDDEN), atol=1e-4)


def test_a_gpu_rounds_the_logits_to_float16_only_where_it_may(monkeypatch):
    monkeypatch.setitem(TUNINGS, "cpu", TUNINGS["gpu"])
    ctx = Context(ml.Layout("tensor=2"), dtype=jnp.bfloat16)
    hidden = (8 * HIDDEN).astype(jnp.bfloat16)  # Logits of up to 64.
    table = TABLE.astype(jnp.bfloat16).astype(np.float32)
    logits = hidden.astype(float) @ table.T

    def off_by(logits_dtype, **options):
        def log_probs_of(hidden, table):
            table = pad_vocab(ctx.layout, ml.Param(table, ("vocab", "embed")))
            labels, mask = jnp.asarray(LABELS), jnp.asarray(MASK)
            return log_probs.token_log_probs(hidden, table, labels, mask, ctx, **options).log_probs

        everything = scipy.special.log_softmax(logits.astype(logits_dtype).astype(float), axis=-1)
        expected = np.take_along_axis(everything, LABELS[..., None], axis=-1)[..., 0] * MASK
        return np.abs(jax.jit(log_probs_of)(hidden, table) - expected).max()

    assert off_by(np.float32) < 1e-4
    assert off_by(np.float16, may_round=True) < 1e-4


@pytest.mark.parametrize(("use", "products"), [("loss", 3), ("log_probs", 4)])
def test_no_product_is_computed_for_a_gradient_that_nobody_asks_for(use, products):
    program = differentiated(use, "data=1").lower(HIDDEN, TABLE).compile()
    assert program.cost_analysis()["flops"] // (2 * HIDDEN.size * len(TABLE)) <= products
