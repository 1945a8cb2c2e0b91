"""Promise 1, a whole run and `meshloom doctor`, on the GPUs that are present."""

import json

import numpy as np
import pytest
from helpers import column, exported, losses, small_config, small_job, train
from labelled import tiny_config

import meshloom as ml
from meshloom.jobs.task_job import task_job
from meshloom.planning.doctor.same_run import mixed_mesh

pytestmark = pytest.mark.gpu

SGD = {"optimizer.name": "sgd", "optimizer.lr": 0.1, "optimizer.clip": None, "train.steps": 10}
WIDER = {"model.embed": 128, "model.heads": 2, "model.init_std": 0.05, "data.length": 64}
BFLOAT16 = {"train.dtype": "bfloat16", "model.attention_dropout": 0, "execution.attention": "fused"}


@pytest.mark.parametrize(
    "execution", [{"execution.remat": "full"}, {"execution.microbatches": 4}], ids=["remat", "microbatches"]
)
def test_the_layout_does_not_change_the_run(corpus, gpus, execution):
    report = ml.verify(small_config(corpus, SGD | execution), [mixed_mesh(gpus)])
    assert report["same"], report


def test_bfloat16_with_the_kernel_stays_near_float32_without_it(corpus, gpus):
    settings = SGD | WIDER | {"model.attention_dropout": 0, "execution.mesh": mixed_mesh(gpus)}
    expected, _ = train(small_job(corpus, settings))
    found, _ = train(small_job(corpus, settings | BFLOAT16))
    np.testing.assert_allclose(column(found, "loss"), column(expected, "loss"), rtol=0.02)
    np.testing.assert_allclose(found[0]["grad_norm"], expected[0]["grad_norm"], rtol=0.05)


def test_a_language_model_learns_in_bfloat16_with_the_kernel(corpus, tmp_path):
    settings = WIDER | BFLOAT16 | {"model.kv_heads": 1, "data.vocab_size": 300}
    config = ml.recipes.lm(size="llama-tiny", data=corpus.text, steps=40, batch=8, out=tmp_path, set=settings)
    curve = losses(ml.run(config).out)
    assert curve[-5:].mean() < 0.7 * curve[0]


@pytest.mark.parametrize("case", ["chat", "dpo"])
def test_lora_on_a_base_in_bfloat16_with_the_kernel_stays_near_float32(labelled, case):
    def curve(settings):
        job = task_job(tiny_config(labelled, case, SGD | WIDER | {"model.attention_dropout": 0} | settings))
        job.prepare()
        return column(train(job)[0], "loss")

    np.testing.assert_allclose(curve(BFLOAT16), curve({}), rtol=0.05)


def test_the_kernels_dropout_draws_new_masks_each_time_that_a_step_runs(corpus):
    dropout = {"model.attention_dropout": 0.5, "train.fused_dropout": True}
    job = small_job(corpus, SGD | WIDER | BFLOAT16 | dropout)
    trainer, state = job.trainer(), job.initial_state()
    found = []
    for _ in range(6):
        step = trainer.dry_run(state, job.batches[0])
        state = step.state
        found.append(step.metrics["loss"])
    assert job.ctx.kernel == "cudnn-dropout"
    assert len(set(found)) == len(found)


def test_a_deterministic_run_resumes_to_the_bit(corpus, gpus, tmp_path):
    settings = {"train.steps": 6, "execution.deterministic": True, "execution.mesh": f"data={gpus}"}
    unbroken = ml.run(small_config(corpus, settings | {"out": tmp_path / "unbroken"})).out
    broken = ml.run(small_config(corpus, settings | {"out": tmp_path / "broken"}), stop_after=3).out
    ml.resume(broken)
    assert exported(broken) == exported(unbroken)


def test_an_exact_run_has_the_bits_of_one_replica(corpus, gpus):
    settings = {"train.exact": True, "train.exact_groups": gpus + 1, "train.dtype": "bfloat16"}
    assert ml.verify(small_config(corpus, settings), [f"data={gpus}"], steps=20)["same"]


def test_doctor_finds_nothing_wrong(cli):
    status, out, _ = cli("doctor", "--json")
    assert status == 0, out
    checks = {check["name"]: check["status"] for check in json.loads(out)["checks"]}
    assert checks["attention, causal"] == checks["same run"] == checks["same bits"] == "ok"
