"""A ragged corpus and a very small BERT, on which a fault in weighting, packing or padding shows."""

import json
import os
import socket
import struct
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import meshloom as ml
from meshloom.jobs.task_job import task_job
from meshloom.mesh.param import named_params
from meshloom.models.families.bert import BERT
from meshloom.pretrained.tensor_map import each_tensor, tensor_map
from meshloom.readers.formats.tfrecord import frame

WORDS = [f"w{n}" for n in range(120)]
# 131 tokens, a prime, so that every tensor axis has to pad it.
VOCAB = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, "##a", "##b", "##c", ".", "[", "]"]
PAD, UNK, CLS, SEP, MASK = range(5)

SMALL = {
    "model.embed": 32,
    "model.heads": 4,
    "model.mlp": 64,
    "model.positions": 64,
    "model.init": "random",
    "model.init_std": 0.1,
    "model.dropout": 0.1,
    "model.attention_dropout": 0.1,
    "data.length": 32,
    "train.batch": 13,  # No mesh divides it.
    "train.steps": 20,
    "train.dtype": "float32",
    "execution.mesh": "data=1",
}
# Seven steps, of which the third and the fifth cross an epoch's end, and the last is short.
THREE_EPOCHS = {"train.steps": None, "train.epochs": 3, "train.batch": 30, "optimizer.lr": 0.01}


class Corpus(NamedTuple):
    text: Path
    vocab: Path


def write_corpus(folder, *, documents=40):
    """Written by arithmetic, so that it is the same with every version of every library."""

    def word(n):
        return WORDS[n * n % 113] + ["", "", "a", "", "bc"][n % 5]

    def line(n):
        return " ".join(word(n * 17 + i) for i in range(1 + n * 7 % 11)) + " ."

    text = "\n\n".join("\n".join(line(d * 9 + i) for i in range(1 + d * d % 7)) for d in range(documents))
    (folder / "text.txt").write_text(text + "\n")
    (folder / "vocab.txt").write_text("\n".join(VOCAB) + "\n")
    return Corpus(folder / "text.txt", folder / "vocab.txt")


def small_config(corpus, settings=None):
    config = ml.recipes.bert_pretrain(size="tiny", data=corpus.text, tokenizer=corpus.vocab, set=SMALL)
    return config.override(settings or {})


def small_job(corpus, settings=None):
    return task_job(small_config(corpus, settings))


def small_flags(corpus, settings=None):
    """The command-line form of `small_config`."""
    words = ["bert-pretrain", "--size", "tiny", "--data", corpus.text, "--tokenizer", corpus.vocab]
    for key, value in (SMALL | (settings or {})).items():
        words += ["--set", f"{key}={value}"]
    return list(map(str, words))


def spawn(*arguments, env=None, before=()):
    """The command line, in a process of its own."""
    command = [*before, sys.executable, "-m", "meshloom", *map(str, arguments)]
    return subprocess.Popen(
        command, env=os.environ | (env or {}), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(process, *, timeout=240):
    """A process's status and output."""
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.kill()
    return process.returncode, output


def wait_until(condition, *processes, timeout=240):
    give_up = time.monotonic() + timeout
    while not condition():
        for process in processes:
            assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < give_up, "timed out"
        time.sleep(0.02)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def status_of(out):
    return json.loads((out / "status.json").read_text())


def saved_steps(out):
    return sorted(int(record.parent.name) for record in (out / "checkpoints").glob("*/checkpoint.json"))


def losses(out):
    rows = read_rows(out / "metrics.jsonl")
    assert column(rows, "step").tolist() == list(range(1, len(rows) + 1))
    return column(rows, "loss")


def exported(out):
    return (out / "export/model.safetensors").read_bytes()


def train(job):
    """Every step's metrics, and the last state."""
    steps = list(job.trainer().steps(job.initial_state(), job.batches, until=job.steps))
    return [step.metrics for step in steps], steps[-1].state


def tensors(state):
    return bert_tensors(state.model, state.layout)


def bert_tensors(model, layout):
    return to_tensors(BERT.defaults, model, "pretraining", layout)


def assert_same_trees(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def to_predict(job, file):
    """The dataset that a job's task makes of a file without labels."""
    features = job.setup.features
    records = features.read(replace(features.data, paths=(str(file),)), "predict")
    return features.dataset(records, job.tokenizer, "predict")


def column(rows, key):
    return np.array([row[key] for row in rows])


def read_rows(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]


def share_on_fullest_device(tree):
    leaves = jax.tree.leaves(tree)
    held = {}
    for shard in (shard for leaf in leaves for shard in leaf.addressable_shards):
        held[shard.device] = held.get(shard.device, 0) + shard.data.nbytes
    return max(held.values()) / sum(leaf.nbytes for leaf in leaves)


def example_bytes(**features):
    """A tf.train.Example, encoded by hand."""

    def varint(n):
        n %= 1 << 64
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    def field(number, payload):
        return varint(number << 3 | 2) + varint(len(payload)) + payload

    def feature(values):
        if isinstance(values[0], bytes):
            return field(1, b"".join(field(1, value) for value in values))
        if isinstance(values[0], float):
            return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
        return field(3, field(1, b"".join(map(varint, values))))

    entries = (field(1, field(1, name.encode()) + field(2, feature(v))) for name, v in features.items())
    return field(1, b"".join(entries))


def bert_record(**changes):
    features = {
        "input_ids": [CLS, 10, MASK, SEP, 12, 13, 14, 15, 16, MASK, SEP, 0],
        "input_mask": [1] * 11 + [0],
        "segment_ids": [0] * 4 + [1] * 7 + [0],
        "masked_lm_positions": [2, 9, 0],
        "masked_lm_ids": [11, 17, 0],
        "masked_lm_weights": [1.0, 1.0, 0.0],
        "next_sentence_labels": [1],
    }
    return frame(example_bytes(**{name: v for name, v in (features | changes).items() if v is not None}))


def to_tensors(config, model, kind, layout):
    """A model, or its gradient, in float32 and in the names and shapes that `transformers` has."""
    slices = tensor_map(config, model, kind)
    return dict(each_tensor(slices, named_params(model).__getitem__, layout, dtype=np.dtype(np.float32)))
