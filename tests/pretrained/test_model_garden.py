"""BERTs of the Model Garden and TF-Hub, in files that TensorFlow writes, against what it computes."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import CLS, SEP, UNK, VOCAB
from logits import head_logits

from meshloom.data.table import Table
from meshloom.readers.config import ReaderConfig
from meshloom.tokenization.loading import load_tokenizer

IDS = [CLS, 6, 12, 35, 9, SEP]
EXPORT = "import sys, meshloom as ml\nfor model in sys.argv[1:]: ml.export(model, f'{model}-export')"


def run(variable, *arguments):
    if not (python := os.environ.get(variable)):
        pytest.skip(f"needs {variable}")
    done = subprocess.run([python, *map(str, arguments)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stderr


def write_models(variable, script, folder):
    (folder / "cased_vocab.txt").write_text("\n".join(VOCAB))
    return run(variable, Path(__file__).with_name(script), folder, json.dumps(IDS))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensorflow")
    assert "Not used" not in write_models("MESHLOOM_TEST_TF_PYTHON", "tensorflow_berts.py", folder)
    return folder


@pytest.mark.system
@pytest.mark.parametrize("name", ["checkpoint", "saved_model", "first_saved_model", "module"])
def test_the_logits_are_tensorflows(name, written):
    with np.load(written / "logits.npz") as expected:  # The other form of GELU would be further off.
        np.testing.assert_allclose(head_logits(written / "exports" / name, IDS), expected[name], atol=3e-6)


@pytest.mark.system
@pytest.mark.parametrize("name", ["saved_model", "module"])
def test_a_model_of_tf_hub_keeps_letter_case_if_it_says_so(name, written):
    assert load_tokenizer(str(written / "exports" / name)).encode(["w1 W1"]) == [[6, UNK]]


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gated", "layer_1/gate/kernel, which BERT lacks"),
        ("narrow", "embedding_projection/kernel, which BERT lacks"),
        ("norm_first", "has norm_first"),
        ("two", "twice"),
        ("no_bert", "has no variables with the names of the Model Garden's BERT"),
    ],
)
def test_another_model_is_refused(name, cause, written):
    assert cause in (written / name / "refusal.txt").read_text()


@pytest.mark.system
def test_records_that_tensorflow_compressed_with_zlib(written):
    rows = Table.read([str(written / "records")], ReaderConfig())
    assert [row.fields for row in rows] == [{"de": f"Tür {n}", "en": f"door {n}"} for n in range(3)]


@pytest.mark.exhaustive
def test_a_checkpoint_of_the_garden_is_fine_tuned(shared, tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(VOCAB[:100]))
    (tmp_path / "train.csv").write_text("text,label\nw1 w2,a\nw3,b\n")
    flags = ["--init", shared / "checkpoints/model-garden-tf2", "--tokenizer", tmp_path / "vocab.txt"]
    flags += ["--data", tmp_path / "train.csv", "--steps", 2, "--out", tmp_path / "run"]
    notices = run("MESHLOOM_TEST_TF_PYTHON", "-m", "meshloom", "train", "classify", *flags)
    assert "Not used" not in notices
    assert "from random weights: classifier.weight, classifier.bias." in notices


@pytest.mark.exhaustive
def test_each_bert_of_the_garden_gives_its_outputs_after_an_export(tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    write_models("MESHLOOM_TEST_GARDEN_PYTHON", "garden_berts.py", tmp_path)
    files = sorted(tmp_path.glob("*.npz"))
    assert len(files) == 10
    run("MESHLOOM_TEST_TF_PYTHON", "-c", EXPORT, *(file.with_suffix("") for file in files))
    for file in files:
        export = tmp_path / f"{file.stem}-export"
        (name,) = json.loads((export / "config.json").read_text())["architectures"]
        with torch.no_grad(), np.load(file) as expected:
            outputs = getattr(transformers, name).from_pretrained(export)(torch.tensor([IDS]))
            for key, value in expected.items():
                np.testing.assert_allclose(outputs[key].numpy(), value, atol=3e-6, err_msg=file.stem)
