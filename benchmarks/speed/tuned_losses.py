"""For each recipe, how the tuned loop reads meshloom's packed rows, and its loss on them."""

from typing import Any

import numpy as np
import torch
import tuned_layers as layers
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import cross_entropy
from tuned_layers import Places, Tokens, drop, rate_of, tensor

Rows = dict[str, np.ndarray]
Batch = dict[str, Any]


def _real(rows: Rows, *names: str, side: str = "") -> Batch:
    segments = rows[f"{side}segments"]
    flat = {side + name: tensor(rows[side + name][segments > 0]) for name in names}
    return flat | {f"{side}where": Tokens.of(segments)}


def _places(rows: Rows, at: np.ndarray, counted: np.ndarray) -> Places:
    segments = rows["segments"]
    number = (segments > 0).cumsum().reshape(segments.shape) - 1
    index, own = (np.take_along_axis(x, at, axis=1) for x in (number, segments))
    return Places(tensor(index[counted]), Tokens.of(own * counted))


def _encode(body: Module, batch: Batch) -> Tensor:
    tables = body.embeddings
    x = tables.word_embeddings(batch["tokens"]) + tables.position_embeddings(batch["positions"])
    if "types" in batch:
        x = x + tables.token_type_embeddings(batch["types"])
    x = drop(tables.LayerNorm(x), rate_of(tables.dropout))
    return layers.encoder(body, x, batch["where"], batch.get("places"))


def pretraining_batch(rows: Rows) -> Batch:
    words = rows["is_prediction"]
    pairs = rows["is_example"]
    counted = np.hstack([words, pairs])
    is_word = np.hstack([words, np.zeros_like(pairs)])
    return _real(rows, "tokens", "positions", "types") | {
        "places": _places(rows, np.hstack([rows["predict_at"], rows["starts_at"]]), counted),
        "words": tensor(np.flatnonzero(is_word[counted])),
        "pairs": tensor(np.flatnonzero(~is_word[counted])),
        "targets": tensor(rows["targets"][words]),
        "random_next": tensor(rows["random_next"][pairs]),
    }


def pretraining_loss(model: Module, batch: Batch) -> Tensor:
    hidden = _encode(model.bert, batch)
    pairs = model.cls.seq_relationship(model.bert.pooler.dense(hidden[batch["pairs"]]).tanh())
    words = model.cls.predictions(hidden[batch["words"]])
    return cross_entropy(words, batch["targets"]) + cross_entropy(pairs, batch["random_next"])


def classify_batch(rows: Rows) -> Batch:
    counted = rows["numbers"] > 0
    labels = {"places": _places(rows, rows["at"], counted), "targets": tensor(rows["targets"][counted])}
    return _real(rows, "tokens", "positions") | labels


def classify_loss(model: Module, batch: Batch) -> Tensor:
    pooled = model.pre_classifier(_encode(model.distilbert, batch)).relu()
    return cross_entropy(model.classifier(drop(pooled, rate_of(model.dropout))), batch["targets"])


def qa_batch(rows: Rows) -> Batch:
    real = rows["segments"] > 0
    window = (rows["positions"][real] == 0).cumsum() - 1
    targets = np.stack([np.flatnonzero(rows["targets"][rows["numbers"] > 0] & bit) for bit in (1, 2)], axis=1)
    outside = tensor(window != np.arange(len(targets))[:, None]).bool()
    return _real(rows, "tokens", "positions") | {"outside": outside, "targets": tensor(targets)}


def qa_loss(model: Module, batch: Batch) -> Tensor:
    logits = model.qa_outputs(_encode(model.distilbert, batch))
    return cross_entropy(torch.where(batch["outside"][..., None], -torch.inf, logits), batch["targets"])


def lm_batch(rows: Rows) -> Batch:
    targets = np.where(rows["numbers"] > 0, rows["targets"], -100)
    return _real(rows | {"targets": targets}, "tokens", "positions", "targets")


def lm_loss(model: Module, batch: Batch) -> Tensor:
    body = model.transformer
    x = drop(body.wte(batch["tokens"]) + body.wpe(batch["positions"]), rate_of(body.drop))
    return cross_entropy(model.lm_head(layers.gpt2(body, x, batch["where"])), batch["targets"])


def translate_batch(rows: Rows) -> Batch:
    return _real(rows, "tokens") | _real(rows, "inputs", "tokens", side="target_")


def translate_loss(model: Module, batch: Batch) -> Tensor:
    source = (layers.t5(model.encoder, batch["tokens"], batch["where"]), batch["where"])
    x = layers.t5(model.decoder, batch["target_inputs"], batch["target_where"], source)
    return cross_entropy(model.lm_head(x * x.shape[1] ** -0.5), batch["target_tokens"])


LOSSES = {
    "bert-pretrain": (pretraining_batch, pretraining_loss),
    "classify": (classify_batch, classify_loss),
    "qa": (qa_batch, qa_loss),
    "lm": (lm_batch, lm_loss),
    "translate": (translate_batch, translate_loss),
}
