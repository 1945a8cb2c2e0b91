"""Every recipe runs at the size tiny with no data, offline."""

import json

import pytest
from helpers import read_rows
from labelled import encoder_in

from meshloom.cli.job_flags import all_recipes

# CI has time for a table and for running text.
MARKS = {"tag": pytest.mark.system, "lm": pytest.mark.system}


@pytest.mark.parametrize(
    "recipe", [pytest.param(x, marks=MARKS.get(x, pytest.mark.exhaustive)) for x in all_recipes()]
)
def test_a_tiny_model_trains_on_the_built_in_example(cli, labelled, tmp_path, recipe):
    flags = ["--size", "tiny", "--steps", 4, "--devices", 1, "--out", tmp_path, "--json"]
    flags += ["--set", f"task.encoder={encoder_in(labelled)}"] * (recipe == "rag")  # In place of a download.
    flags += ["--set", "decode.max_new_tokens=4"] * (recipe in ("rag", "translate", "seq2seq"))
    status, out, error = cli("train", recipe, *flags)
    assert status == 0, error
    assert [row["skipped"] for row in read_rows(tmp_path / "metrics.jsonl")] == [False] * 4
    assert recipe == "toy" or json.loads(out)["eval"]["eval"]["examples"] > 10
    assert "\x1b" not in out + error  # This is no terminal.


@pytest.mark.parametrize("size", ["small", None])
def test_a_larger_model_is_never_given_an_example(cli, tmp_path, size):
    status, _, error = cli("train", "lm", *["--size", size] * bool(size), "--out", tmp_path)
    assert (status, "There is no data" in error) == (2, True)
