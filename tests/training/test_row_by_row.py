"""Taking a step a row at a time changes no run, and holds less."""

import jax
import numpy as np
import pytest
from helpers import column, train
from labelled import tiny_config

from meshloom.data import row_by_row
from meshloom.jobs import batching
from meshloom.jobs.task_job import task_job
from meshloom.planning.explain import compile_step
from meshloom.training.row_by_row import sum_over_rows

SGD = {"optimizer.name": "sgd", "optimizer.lr": 0.1, "optimizer.clip": None, "train.steps": 3}
OTHERS = [
    pytest.param(case, marks=pytest.mark.exhaustive) for case in ("chat", "classify", "qa", "translate")
]


@pytest.mark.system
@pytest.mark.parametrize("case", ["dpo", *OTHERS])
def test_row_by_row_is_the_same_run(labelled, case, monkeypatch):
    for module in (row_by_row, batching):
        monkeypatch.setattr(module, "ROW_TOKENS", 48)  # Some examples are longer, and some share a row.
    monkeypatch.setattr(row_by_row, "choose_widths", lambda *_, widest, cost: (min(48, widest // 2), widest))

    def metrics(is_on):
        job = task_job(tiny_config(labelled, case, SGD | {"execution.row_by_row": is_on}))
        assert bool(job.batches.row_widths) == is_on
        job.prepare()
        return train(job)[0]

    actual, expected = metrics(True), metrics(False)
    for key in ("loss", "grad_norm", "tokens", "examples"):
        np.testing.assert_allclose(column(actual, key), column(expected, key), rtol=1e-5)


def test_each_row_is_cut_to_the_narrowest_width_that_holds_it_and_empty_ones_are_skipped():
    lengths = np.array([3, 0, 9, 4, 5, 0])
    ids = (np.arange(12)[None] < lengths[:, None])[:, None].astype(np.int32)
    batch = {"ids": ids, "short": ids[..., :2, None]}

    def sizes(row):
        return jax.numpy.array([1, row["ids"].sum(), row["ids"].size])

    totals = jax.jit(lambda batch: sum_over_rows(sizes, batch, (4, 8, 12)))(batch)
    assert totals.tolist() == [4, lengths.sum(), 4 + 4 + 8 + 12]


@pytest.mark.parametrize(("cost", "expected"), [(0, (16, 64, 100)), (400, (16, 100)), (1e4, (100,))])
def test_a_width_must_save_what_it_costs_to_compile(cost, expected):
    lengths = np.array([10] * 20 + [60] * 5 + [99])
    assert row_by_row.choose_widths(lengths, widest=100, cost=cost) == expected


@pytest.mark.system
def test_a_step_in_bfloat16_holds_a_fraction_of_the_memory(labelled):
    def temporary_bytes(is_on):
        settings = {
            "execution.row_by_row": is_on,
            "train.batch": 64,
            "train.dtype": "bfloat16",
            "model.layers": 8,
        }
        return (
            compile_step(task_job(tiny_config(labelled, "chat", settings)))
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert temporary_bytes(True) < temporary_bytes(False) / 10
