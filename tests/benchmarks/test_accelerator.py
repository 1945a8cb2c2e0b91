"""The benchmark for a GPU, with tiny models on the CPU."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.exhaustive

ROOT = Path(__file__).parents[2]


@pytest.fixture
def checkout(tmp_path):
    """A copy of the benchmark, which a test may change."""
    shutil.copytree(ROOT / "benchmarks/accelerator", tmp_path / "benchmarks/accelerator")
    (tmp_path / "src").symlink_to(ROOT / "src")
    return tmp_path


def benchmark(checkout, flags):
    command = [
        sys.executable,
        "benchmarks/accelerator",
        "--tiny",
        "--rounds=2",
        "--steps=2",
        "--json=out.json",
    ]
    done = subprocess.run([*command, *flags.split()], cwd=checkout, capture_output=True, text=True)
    return done, json.loads((checkout / "out.json").read_text())


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("gpt2-124m", "--dtype float32 --apart"),
        ("bert-large", "--dtype float32"),
        ("llama-1b", "--dtype float32 --peer-compile model"),
        ("bert-large", "--dtype bfloat16"),
    ],
)
def test_both_sides_take_the_same_steps_and_are_timed(checkout, model, flags):
    done, (row,) = benchmark(checkout, f"--models {model} {flags}")
    assert (done.returncode, row["error"]) == (0, None), done.stderr
    ours, peer = row["meshloom"], row["pytorch"]
    assert len(ours["seconds"]) == len(peer["seconds"]) == 2
    assert ours["tokens_per_second"] == pytest.approx(4 * 4 * 32 / sum(ours["seconds"]))
    assert f"{peer['tokens_per_second']:,.0f}" in done.stdout


def test_a_peer_that_does_other_work_is_an_error(checkout):
    models = checkout / "benchmarks/accelerator/peer_models.py"
    models.write_text(models.read_text().replace("causal=True", "causal=False"))
    done, (row,) = benchmark(checkout, "--models gpt2-124m --dtype float32")
    assert (done.returncode, "The sides differ" in row["error"]) == (1, True)


def test_a_fallback_from_the_kernel_is_an_error_and_the_next_model_is_tried(checkout):
    done, rows = benchmark(checkout, "--models gpt2-124m llama-1b --set execution.attention=fused")
    assert done.returncode == 1
    assert ["execution.attention is fused, but" in row["error"] for row in rows] == [True, True]
