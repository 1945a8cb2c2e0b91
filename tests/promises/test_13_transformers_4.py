"""Promise 13: each family's exports mean in `transformers` 4 and 5 what their sources mean in 5."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from peers import make, make_t5

import meshloom as ml
from meshloom.models.registry import FAMILIES

observe_folders = pytest.importorskip("observe_folders")

pytestmark = pytest.mark.exhaustive

GENERATION = {"no_repeat_ngram_size": 2, "min_new_tokens": 22, "max_new_tokens": 24}
CASES = {
    class_name: (family.classes["none"].removesuffix("Model").removesuffix("Text"), kind)
    for family in FAMILIES.values()
    for kind, class_name in family.classes.items()
    if family.name not in ("t5", "transformer")
}
T5_VERSIONS = ["1.0", "1.1"]


def make_source(case, folder):
    if case in T5_VERSIONS:
        make_t5(folder, version=case)
    else:
        title, kind = CASES[case]
        labels = ["a", "b", "c"] if kind in ("classify", "tag") else None
        model = make(title, case.removeprefix(title).removeprefix("Text"), folder, labels=labels)
        model.bfloat16().float().save_pretrained(folder)  # So that an export in bfloat16 loses nothing.
    generation = folder / "generation_config.json"
    if generation.exists():
        stated = json.loads(generation.read_text()) | GENERATION | {"_from_model_config": False}
        generation.write_text(json.dumps(stated))
        (folder / "chat_template.jinja").write_text("w1 {{ messages[0].content }}")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Their folder, and what version 4 makes of each."""
    if not (packages := os.environ.get("MESHLOOM_TEST_TRANSFORMERS_4")):
        pytest.skip("needs MESHLOOM_TEST_TRANSFORMERS_4, a folder into which pip has installed that version")
    root = tmp_path_factory.mktemp("exports")
    for case in [*CASES, *T5_VERSIONS]:
        make_source(case, root / case / "in")
        dtype = "float32" if case in T5_VERSIONS else "bfloat16"
        is_bare = case in CASES and CASES[case][1] == "none"
        ml.export(root / case / "in", root / case / "out", encoder_only=is_bare, dtype=dtype, shard_mb=0.02)
    command = [sys.executable, observe_folders.__file__, root / "seen.json", *root.glob("*/out")]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": packages}, check=True)
    seen = json.loads((root / "seen.json").read_text())
    assert seen["version"].startswith("4.")
    return root, seen


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("case", [*CASES, *T5_VERSIONS])
def test_an_export_gives_the_ids_outputs_and_text_of_its_source(exports, case, version):
    root, seen_by_4 = exports
    out = root / case / "out"
    expected = observe_folders.observe(root / case / "in")
    actual = seen_by_4[str(out)] if version == 4 else observe_folders.observe(out)
    assert not actual["faults"], actual["faults"][0]
    np.testing.assert_allclose(actual.pop("outputs"), expected.pop("outputs"), atol=1e-4)
    assert actual == expected
