"""The losses that couple examples are those of the plain formulas on the whole batch, however it is cut."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import column, share_on_fullest_device, train
from labelled import text, tiny_config, write_lines

from meshloom.jobs.task_job import task_job
from meshloom.mesh.param import named_arrays
from meshloom.nn.inputs import Tokens
from meshloom.tasks.embed import objective
from meshloom.tasks.shared.batches import rows_of
from meshloom.training.feed import with_max_fills
from meshloom.training.step import gradient

NO_DROPOUT = {"model.dropout": 0, "model.attention_dropout": 0}
SGD = {"optimizer.name": "sgd", "optimizer.lr": 0.02, "optimizer.clip": None}
# Queries with several positives, a document that two queries share, and negatives that are positives.
RECORDS = [
    {
        "query": text(n % 9, 5) + f" w{n % 9}",
        "positive": f"w{n % 11} " + text(n % 11, 20),
        "negatives": negatives,
    }
    for n in range(14)
    for negatives in [[f"w{(n + k) % 11} " + text((n + k) % 11, 20) for k in (2, 9)][: n % 3]]
]


def job_of(labelled, tmp_path, case, records, settings):
    data = write_lines(tmp_path / "data.jsonl", records)
    return task_job(tiny_config(labelled, case, NO_DROPOUT | {"train.batch": 12} | settings, data=data))


def our_gradient(job, model):
    batch = jax.tree.map(jnp.asarray, with_max_fills(job.batches[0]))
    grads, metrics = jax.jit(functools.partial(gradient, loss=job.loss, ctx=job.ctx))(model, batch)
    return metrics["loss"].total / metrics["loss"].weight, grads


def assert_same(actual, expected):
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-5)
    for name, grad in named_arrays(expected[1]).items():
        np.testing.assert_allclose(named_arrays(actual[1])[name], grad, atol=2e-5, rtol=1e-4, err_msg=name)


def first_step(job):
    """Each example's texts, as rows."""
    return [rows_of(job.batches.examples, n) for n in job.batches.order.take(0, 12).index]


def padded(rows):
    return jax.tree.map(lambda *x: jnp.stack(x), *(row.tokens for row in rows))


def mean_vectors(model, rows, ctx):
    tokens = padded(rows)
    hidden = model.body(Tokens(tokens.ids, tokens.segment_ids, tokens.positions), ctx)
    return (hidden * tokens.mask[..., None]).sum(axis=1) / tokens.mask.sum(axis=1, keepdims=True)


def unit(vectors):
    return vectors / jnp.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.mark.optimised
def test_in_batch_negatives_in_two_passes_give_the_plain_gradient(labelled, tmp_path, monkeypatch):
    monkeypatch.setattr(objective, "_MIN_BLOCK", 5)  # Several blocks, of which the last is not full.
    monkeypatch.setattr(objective, "_LOGITS_AT_ONCE", 1)
    settings = {"execution.microbatches": 8, "task.matryoshka": "8"}
    job = job_of(labelled, tmp_path, "embed", RECORDS, settings)
    model = job.initial_state().model
    lists = first_step(job)
    documents = [row for each in lists for row in each[1:]]
    targets = np.cumsum([0, *(len(each) - 1 for each in lists[:-1])])

    def ids(text):
        return job.tokenizer.encode([text])[0]

    relevant = [(ids(each["query"]), ids(each["positive"])) for each in RECORDS]
    is_left_out = np.array(
        [[(x[0].token_ids()[1:-1], row.token_ids()[1:-1]) in relevant for row in documents] for x in lists]
    )
    is_left_out[np.arange(12), targets] = False
    assert is_left_out.sum() > 12

    def plain(model):
        vectors = mean_vectors(model, [*(each[0] for each in lists), *documents], job.ctx)
        total = 0
        for width in (32, 8):
            cut = unit(vectors[:, :width])
            logits = jnp.where(is_left_out, -jnp.inf, 20 * cut[:12] @ cut[12:].T)
            total -= jax.nn.log_softmax(logits)[np.arange(12), targets].mean()
        return total

    assert_same(our_gradient(job, model), jax.jit(jax.value_and_grad(plain))(model))


@pytest.mark.system
def test_cosent_gives_the_plain_gradient(labelled, tmp_path):
    records = [
        {"sentence1": text(n, 9), "sentence2": text(n + 4, 9), "score": n % 4 - 1.5} for n in range(11)
    ]
    job = job_of(labelled, tmp_path, "embed", records, {"train.steps": None, "train.epochs": 1})
    model = job.initial_state().model
    pairs = [rows_of(job.batches.examples, n) for n in range(11)]
    labels = np.array([each["score"] for each in records])

    def plain(model):
        vectors = unit(mean_vectors(model, [row for pair in pairs for row in pair], job.ctx))
        scores = 20 * (vectors[::2] * vectors[1::2]).sum(axis=1)
        return jnp.log(1 + (jnp.exp(scores[:, None] - scores[None]) * (labels[:, None] < labels[None])).sum())

    assert_same(our_gradient(job, model), jax.jit(jax.value_and_grad(plain))(model))


@pytest.mark.system
def test_the_listwise_loss_gives_the_plain_gradient(labelled, tmp_path):
    records = [
        {"query": f"w{n % 12}", "document": f"w{n} " + text(n, 9), "label": (n < 12) * 2 + (n % 5 == 0)}
        for n in range(41)
    ]
    job = job_of(labelled, tmp_path, "listwise", records, {"execution.microbatches": 3})
    model = job.initial_state().model
    lists = first_step(job)
    rows = [row for each in lists for row in each]
    assert len(rows) == 41

    def plain(model):
        logits = model(padded(rows), job.ctx, jnp.zeros((41, 1), np.int32)).ravel()
        total = 0
        for own, each in zip(jnp.split(logits, np.cumsum(list(map(len, lists)))[:-1]), lists, strict=True):
            labels = np.array([row.labels[0] for row in each])
            total -= (jax.nn.log_softmax(own) * labels).sum() / labels.sum()
        return total / 12

    assert_same(our_gradient(job, model), jax.jit(jax.value_and_grad(plain))(model))


@pytest.fixture(scope="module")
def on_one_device(labelled):
    return functools.cache(lambda case: train(task_job(tiny_config(labelled, case, SGD)))[0])


@pytest.mark.parametrize(
    ("case", "mesh", "microbatches"),
    [
        pytest.param("embed", "data=4", 1, marks=pytest.mark.system),
        pytest.param("embed", "data=2,stage=2", 2, marks=pytest.mark.system),
        *(
            pytest.param(case, mesh, microbatches, marks=pytest.mark.exhaustive)
            for case in ("embed", "cosent", "listwise")
            for mesh in ("data=1", "data=3", "fsdp=4", "data=2,sequence=2,tensor=2", "fsdp=2,stage=2")
            for microbatches in (1, 8)
        ),
    ],
)
def test_no_mesh_or_microbatches_change_the_run_with_dropout(
    labelled, on_one_device, case, mesh, microbatches
):
    job = task_job(
        tiny_config(labelled, case, SGD | {"execution.mesh": mesh, "execution.microbatches": microbatches})
    )
    rows, state = train(job)
    expected = on_one_device(case)
    assert rows[0]["loss"] == pytest.approx(expected[0]["loss"], rel=1e-5)
    assert rows[0]["grad_norm"] == pytest.approx(expected[0]["grad_norm"], rel=1e-4)
    np.testing.assert_allclose(column(rows, "loss"), column(expected, "loss"), rtol=1e-4)
    ids = job.trainer().feed([job.batches[0]]).tokens.ids
    assert ids.addressable_shards[0].data.size * job.layout.batch_shards == ids.size
    assert share_on_fullest_device(state.model) < 0.8 or mesh in ("data=1", "data=3", "data=4")


def test_a_text_that_is_its_own_positive_gets_two_masks(labelled, tmp_path):
    job = job_of(labelled, tmp_path, "embed", [{"anchor": "w1 w2", "positive": "w1 w2"}], {})
    query, positive = rows_of(job.batches.examples, 0)
    assert query.token_ids() == positive.token_ids()
    assert query.tokens.example_bits[0] != positive.tokens.example_bits[0]


def test_each_epoch_draws_other_negatives_and_none_twice(labelled, tmp_path):
    records = [{"query": "w0", "positive": "w1", "negatives": [f"w{n}" for n in range(2, 12)]}]
    job = job_of(labelled, tmp_path, "embed", records, {"task.negatives": 3, "train.batch": 1})
    draws = [job.batches.plan(step)[0].text.tolist() for step in range(20)]
    assert all(each[:2] == [0, 1] and len(set(each)) == len(each) == 5 for each in draws)
    assert {number for each in draws for number in each} == set(range(12))


@pytest.mark.system
def test_memory_follows_the_microbatch(labelled, tmp_path):
    def bytes_needed(batch):
        records = [{"query": f"w{n % 64} w{n // 64}", "positive": text(n, 60)} for n in range(4096)]
        settings = {"train.batch": batch, "execution.microbatches": batch // 64, "data.length": 64}
        job = job_of(labelled, tmp_path, "embed", records, settings | {"model.mlp": 1024, "train.steps": 1})
        trainer = job.trainer()
        memory = trainer.compile(job.initial_state(), trainer.feed([job.batches[0]])).memory_analysis()
        return memory.temp_size_in_bytes + memory.argument_size_in_bytes

    assert bytes_needed(4096) < 2 * bytes_needed(64)
