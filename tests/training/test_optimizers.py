"""Optimizers on stacked, padded, sharded weights, against plain optax on the original matrices."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import share_on_fullest_device, to_tensors

import meshloom as ml
from meshloom.mesh.param import EXPERT, VOCAB, map_params, named_params
from meshloom.mesh.placement import pad_vocab
from meshloom.models.config import Head
from meshloom.models.families.bert import BertConfig
from meshloom.models.registry import FAMILIES
from meshloom.training.optimizers import OptimizerConfig, make_optimizer, make_schedule

# Wide enough for Adafactor to factor, but only if it takes `heads head` as one side.
MODEL = BertConfig(layers=2, embed=128, heads=4, mlp=160, vocab=129, positions=16)
SPARSE = replace(FAMILIES["mixtral"].sizes["tiny"], mlp=160, experts=4, vocab=129)
LR = 0.01


def matrices(tree):
    return {name: value.ndim == 2 for name, value in tree.items()}


def plain_muon(momentum):
    """As published, with each Newton-Schulz step taken on the matrix itself."""

    def labels(tree):
        tables = ("embeddings", "seq_relationship", "embed_tokens", "moe.gate")
        is_hidden = {name: x.ndim == 2 and not any(map(name.count, tables)) for name, x in tree.items()}
        return {name: "muon" if hidden else "adam" for name, hidden in is_hidden.items()}

    def direction(x):
        x /= jnp.linalg.norm(x)
        for _ in range(5):
            gram = x @ x.T
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
        return 0.2 * max(x.shape) ** 0.5 * x

    muon = optax.chain(
        optax.trace(momentum, nesterov=True), optax.stateless_with_tree_map(lambda x, _: direction(x))
    )
    return optax.chain(
        optax.partition({"muon": muon, "adam": optax.scale_by_adam(eps=1e-6)}, labels),
        optax.add_decayed_weights(0.1, matrices),
        optax.scale(-LR),
    )


PLAIN = {
    "adamw": ({"beta2": 0.9}, optax.adamw(LR, b2=0.9, eps=1e-6, weight_decay=0.1, mask=matrices)),
    "adam": (
        {"beta1": 0.8},
        optax.chain(optax.add_decayed_weights(0.1, matrices), optax.adam(LR, 0.8, eps=1e-6)),
    ),
    "lamb": (
        {"epsilon": 1e-4},
        optax.chain(
            optax.scale_by_adam(eps=1e-4),
            optax.add_decayed_weights(0.1, matrices),
            optax.masked(optax.scale_by_trust_ratio(), matrices),
            optax.scale(-LR),
        ),
    ),
    "lamb for all": ({"trust_ratio": "all"}, optax.lamb(LR, weight_decay=0.1, mask=matrices)),
    "muon": ({"momentum": 0.9}, plain_muon(0.9)),
    "adafactor": (
        {"decay": 0.7, "step_offset": -3},
        optax.adafactor(
            LR, decay_rate=0.7, decay_offset=-3, weight_decay_rate=LR * 0.1, weight_decay_mask=matrices
        ),
    ),
    "sgd": ({"momentum": 0.9}, optax.chain(optax.add_decayed_weights(0.1, matrices), optax.sgd(LR, 0.9))),
}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.system] * (case == "lamb for all")) for case in PLAIN]
)
def test_ten_updates_agree_with_plain_optax(case):
    check_updates(case, MODEL, "pretraining", ml.Layout("fsdp=2,tensor=2"), steps=10)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("case", "mesh"),
    [
        ("lamb", "expert=2,tensor=2"),
        ("adafactor", "fsdp=2,expert=2,tensor=2"),
        ("muon", "fsdp=2,expert=2,tensor=2"),
        ("muon", "stage=2,expert=2,tensor=2"),
    ],
)
def test_a_model_with_experts_is_updated_as_by_plain_optax(case, mesh):
    check_updates(case, SPARSE, "lm", ml.Layout(mesh), steps=3)


@pytest.mark.parametrize("name", ["lamb", "adafactor", "muon"])
def test_each_expert_is_updated_as_a_matrix_of_its_own(name):
    optimizer = make_optimizer(OptimizerConfig(name=name, lr=LR, warmup=0), steps=10)
    update = jax.jit(
        lambda grads, weights: optimizer.update(grads, optimizer.init(weights), weights, step=0)[0]
    )
    scales = np.array([1, 30])[:, None, None]
    both = (scales * np.random.default_rng(0).normal(size=(2, 2, 128, 128))).astype("f4")
    stacked = update(*({"up": ml.Param(x, (EXPERT, "embed", "mlp"))} for x in both))["up"].value
    for expert in range(2):
        alone = update(*({"up": ml.Param(x[expert], ("embed", "mlp"))} for x in both))["up"].value
        np.testing.assert_allclose(stacked[expert], alone, atol=1e-4 * np.abs(alone).max())


def check_updates(case, model, kind, layout, *, steps):
    def tensors(tree):
        return to_tensors(model, tree, kind, layout)

    def words(tree):
        return next(param for param in named_params(tree).values() if VOCAB in param.dims)

    settings, plain = PLAIN[case]
    name = case.split()[0]
    config = OptimizerConfig(name=name, lr=LR, schedule="constant", warmup=0, weight_decay=0.1, **settings)
    random = np.random.default_rng(0)
    state = ml.init(
        functools.partial(model.build, head=Head(kind)),
        make_optimizer(config, steps=10, layout=layout),
        layout,
    )
    assert words(state.model).padding == 1
    assert share_on_fullest_device(state.optimizer_state) < 0.55

    def noise(param):
        shape = tuple(param.sizes.values())
        # A scale for each layer, expert or row, so that a statistic over the wrong dimensions shows.
        scaled = 2 if EXPERT in param.dims else 1
        scale = random.lognormal(size=(*shape[:scaled], *[1] * (len(shape) - scaled)))
        return ml.Param((scale * random.normal(size=shape)).astype("f4"), param.dims)

    @functools.partial(jax.jit, static_argnums=0)
    def update(optimizer, grads, moments, weights):
        updates, moments = optax.with_extra_args_support(optimizer).update(grads, moments, weights, step=0)
        return moments, optax.apply_updates(weights, updates)

    ours = (state.optimizer_state, state.model)
    theirs = (plain.init(start := tensors(state.model)), start)
    for _ in range(steps):
        grads = map_params(noise, state.model)
        ours = update(state.optimizer, jax.jit(functools.partial(pad_vocab, layout))(grads), *ours)
        theirs = update(plain, tensors(grads), *theirs)
    for key, value in tensors(ours[1]).items():
        moved = value - start[key]
        expected = theirs[1][key] - start[key]
        np.testing.assert_allclose(moved, expected, atol=1e-4 * np.abs(expected).max(), err_msg=key)
    assert not np.asarray(words(ours[1]).value)[-1].any()


@pytest.mark.parametrize(
    ("schedule", "decay"),
    [
        ("linear", optax.linear_schedule(2, 0.5, 90)),
        ("polynomial", optax.polynomial_schedule(2, 0.5, 2, 90)),
        ("cosine", optax.cosine_decay_schedule(2, 90, alpha=0.25)),
        ("constant", lambda after: np.full(90, 2)),
        ("inverse-sqrt", lambda after: 2 * np.sqrt(10 / (after + 11))),
    ],
)
@pytest.mark.parametrize("warmup", [10, 0.1])
def test_a_schedule_warms_up_and_then_decays(schedule, decay, warmup):
    rates = make_schedule(OptimizerConfig(lr=2, end_lr=0.5, schedule=schedule, warmup=warmup), steps=100)
    np.testing.assert_allclose(rates(np.arange(10)), np.arange(1, 11) / 5, rtol=1e-6)
    np.testing.assert_allclose(rates(np.arange(10, 100)), decay(np.arange(90)), rtol=1e-5)


def test_inverse_square_root_stops_at_the_end_rate():
    rates = make_schedule(OptimizerConfig(lr=2, end_lr=0.5, schedule="inverse-sqrt", warmup=1), steps=100)
    assert rates(np.array(99)) == 0.5
