"""Original BERT checkpoints, against a forward pass in NumPy on the variables as TensorFlow reads them."""

import math
import os
import subprocess

import numpy as np
import pytest

import meshloom as ml

pytestmark = pytest.mark.system
PYTHON = os.environ.get("MESHLOOM_TEST_TF_PYTHON", "")

# As run_classifier.py leaves one: a head without a scope, and Adam's slots among the weights.
WRITE = """
import json, sys, numpy as np, tensorflow.compat.v1 as tf
folder, random = sys.argv[1], np.random.default_rng(0)
shapes = {"output_weights": (3, 8), "output_bias": (3,), "output_bias/adam_m": (3,), "global_step": ()}
for name, rows in (("word", 131), ("position", 32), ("token_type", 2)):
    shapes[f"bert/embeddings/{name}_embeddings"] = (rows, 8)
layer = "bert/encoder/layer_0/"
dense = {f"{layer}attention/self/{name}": (8, 8) for name in ("query", "key", "value")}
dense |= {f"{layer}attention/output/dense": (8, 8), f"{layer}intermediate/dense": (8, 12)}
for name, shape in (dense | {f"{layer}output/dense": (12, 8), "bert/pooler/dense": (8, 8)}).items():
    shapes |= {f"{name}/kernel": shape, f"{name}/bias": shape[1:]}
for name in ("bert/embeddings/", f"{layer}attention/output/", f"{layer}output/"):
    shapes |= {f"{name}LayerNorm/gamma": (8,), f"{name}LayerNorm/beta": (8,)}
values = {name: random.normal(0, 0.5, shape).astype("f4") for name, shape in shapes.items()}
saver = tf.train.Saver({name: tf.Variable(value) for name, value in values.items()})
saver.save(None, f"{folder}/model.ckpt-9")
np.savez(f"{folder}/values.npz", **values)
sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=12)
json.dump(dict(sizes, vocab_size=131, max_position_embeddings=32), open(f"{folder}/bert_config.json", "w"))
"""


@pytest.fixture
def with_tensorflow():
    if not PYTHON:
        pytest.skip("needs MESHLOOM_TEST_TF_PYTHON, a Python with the tf extra")

    def run(*arguments):
        done = subprocess.run([PYTHON, *map(str, arguments)], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stderr

    return run


def forward(values, ids):
    def dense(x, name):
        return x @ values[f"{name}/kernel"] + values[f"{name}/bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * values[f"{name}LayerNorm/gamma"] + values[f"{name}LayerNorm/beta"]

    word, position, type_ = (
        values[f"bert/embeddings/{n}_embeddings"] for n in ("word", "position", "token_type")
    )
    x = norm(word[ids] + position[: len(ids)] + type_[0], "bert/embeddings/")
    layer = "bert/encoder/layer_0/"
    q, k, v = (dense(x, f"{layer}attention/self/{name}") for name in ("query", "key", "value"))
    weights = np.exp(q @ k.T / 8**0.5)
    mixed = weights / weights.sum(-1, keepdims=True) @ v
    x = norm(x + dense(mixed, f"{layer}attention/output/dense"), f"{layer}attention/output/")
    wide = dense(x, f"{layer}intermediate/dense")
    wide = wide * (1 + np.vectorize(math.erf)(wide / 2**0.5)) / 2
    x = norm(x + dense(wide, f"{layer}output/dense"), f"{layer}output/")
    logits = np.tanh(dense(x[0], "bert/pooler/dense")) @ values["output_weights"].T + values["output_bias"]
    return np.exp(logits) / np.exp(logits).sum()


def test_a_fine_tuned_checkpoint_predicts_as_its_variables_do(with_tensorflow, corpus, tmp_path):
    with_tensorflow("-c", WRITE, tmp_path)
    vocabulary = corpus.vocab.read_text()
    (tmp_path / "vocab.txt").write_text(vocabulary)
    notices = with_tensorflow(
        "-m", "meshloom", "export", tmp_path / "model.ckpt-9", "--out", tmp_path / "out"
    )
    assert "notice" not in notices
    (tmp_path / "texts.txt").write_text("w1 w7 w30\n")
    (predicted,) = ml.predict(tmp_path / "out", tmp_path / "texts.txt")
    with np.load(tmp_path / "values.npz") as values:
        chances = forward(
            values, [vocabulary.split().index(w) for w in ["[CLS]", "w1", "w7", "w30", "[SEP]"]]
        )
    assert predicted == {
        "row": 0,
        "prediction": f"LABEL_{chances.argmax()}",
        "score": pytest.approx(chances.max(), abs=1e-5),
        "probabilities": pytest.approx({f"LABEL_{n}": x for n, x in enumerate(chances)}, abs=1e-5),
    }


def test_a_published_checkpoint_is_used_whole_and_goes_on_pretraining(with_tensorflow, shared, tmp_path):
    (tmp_path / "text.txt").write_text("all work and no play\nmakes jack a dull boy\n\n" * 9)
    flags = ["--data", tmp_path / "text.txt", "--steps", 2, "--out", tmp_path / "run"]
    source = shared / "checkpoints/tf_bert_tiny"
    printed = with_tensorflow("-m", "meshloom", "train", "bert-pretrain", "--init", source, *flags)
    (notice,) = [line for line in printed.splitlines() if "notice" in line]
    assert "Nothing is held out" in notice  # So no weight was drawn anew or left unused.
    assert (tmp_path / "run/export/model.safetensors").exists()
