"""Each recipe on a GPU, against the same run on a CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import losses
from labelled import CASES, tiny_config

import meshloom as ml

pytestmark = pytest.mark.gpu

SGD = {"optimizer.name": "sgd", "optimizer.lr": 0.01, "train.steps": 4}
FOR_THE_KERNEL = {"model.embed": 128, "model.heads": 2, "model.attention_dropout": 0}
RECIPES = ["classify", "qa", "tag", "lm", "translate", "spans", "seq2seq", "chat", "dpo", "embed", "rerank"]
ON_A_CPU = """
import json, sys
from pathlib import Path
from labelled import tiny_config
import meshloom as ml
folder, case, settings = sys.argv[1:]
ml.run(tiny_config(Path(folder), case, json.loads(settings)))
"""


def run_on_a_cpu(folder, case, settings):
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    command = [sys.executable, "-c", ON_A_CPU, folder, case, json.dumps(settings, default=str)]
    subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": path}, check=True)
    return settings["out"]


@pytest.mark.parametrize("case", RECIPES)
def test_a_gpu_gives_the_run_of_a_cpu(labelled, tmp_path, case):
    settings = SGD | FOR_THE_KERNEL | {"train.dtype": "float32", "execution.mesh": "data=1"}
    if case in ("translate", "spans", "seq2seq"):
        settings |= {"model.init_std": 0.3} | ({} if case == "translate" else {"model.head": 64})
    fused = {"train.dtype": "bfloat16", "execution.attention": "fused", "out": tmp_path / "fused"}

    expected = run_on_a_cpu(labelled, case, settings | {"out": tmp_path / "cpu"})
    in_float32 = ml.run(tiny_config(labelled, case, settings | {"out": tmp_path / "gpu"})).out
    in_bfloat16 = ml.run(tiny_config(labelled, case, settings | fused)).out

    np.testing.assert_allclose(losses(in_float32), losses(expected), rtol=1e-4)
    np.testing.assert_allclose(losses(in_bfloat16), losses(expected), rtol=0.05)
    data = labelled / CASES[case][1]
    scores = [ml.load(out).evaluate(data) for out in (in_bfloat16, expected)]
    assert scores[0]["loss"] == pytest.approx(scores[1]["loss"], rel=0.05)
