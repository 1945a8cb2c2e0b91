"""For each recipe, how the tuned loop reads meshloom's packed rows, and its loss on them."""

from typing import Any

import numpy as np
import torch
import tuned_layers as layers
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import cross_entropy
from tuned_layers import Encoded, Gathered, Packing, dropout, rate_of, tensor

Rows = dict[str, np.ndarray]
"""The arrays of one of meshloom's batches, by the dotted paths of its fields."""
Batch = dict[str, Any]


def _unpadded(rows: Rows, *fields: str, of: str = "tokens") -> Batch:
    """Some fields of one of a batch's `Tokens`, as flat lists."""
    segment_ids = rows[f"{of}.segment_ids"]
    flat = {field: tensor(rows[f"{of}.{field}"][segment_ids > 0]) for field in fields}
    return flat | {"packing": Packing.of(segment_ids)}


def _gathered(rows: Rows, indices: np.ndarray, mask: np.ndarray) -> Gathered:
    segment_ids = rows["tokens.segment_ids"]
    flat_indices = (segment_ids > 0).cumsum().reshape(segment_ids.shape) - 1
    their_indices = np.take_along_axis(flat_indices, indices, axis=1)
    their_segment_ids = np.take_along_axis(segment_ids, indices, axis=1)
    return Gathered(tensor(their_indices[mask]), Packing.of(np.where(mask, their_segment_ids, 0)))


def _encode(body: Module, batch: Batch) -> Tensor:
    embeddings = body.embeddings
    x = embeddings.word_embeddings(batch["ids"]) + embeddings.position_embeddings(batch["positions"])
    if "type_ids" in batch:
        x = x + embeddings.token_type_embeddings(batch["type_ids"])
    x = dropout(embeddings.LayerNorm(x), rate_of(embeddings.dropout))
    return layers.encoder(body, x, batch["packing"], batch.get("gathered"))


def pretraining_batch(rows: Rows) -> Batch:
    words = rows["mask"]
    pairs = rows["is_example"]
    mask = np.hstack([words, pairs])
    is_word = np.hstack([words, np.zeros_like(pairs)])
    return _unpadded(rows, "ids", "positions", "type_ids") | {
        "gathered": _gathered(rows, np.hstack([rows["indices"], rows["cls_indices"]]), mask),
        "words": tensor(np.flatnonzero(is_word[mask])),
        "pairs": tensor(np.flatnonzero(~is_word[mask])),
        "labels": tensor(rows["labels"][words]),
        "is_random_next": tensor(rows["is_random_next"][pairs]),
    }


def pretraining_loss(model: Module, batch: Batch) -> Tensor:
    hidden = _encode(model.bert, batch)
    pairs = model.cls.seq_relationship(model.bert.pooler.dense(hidden[batch["pairs"]]).tanh())
    words = model.cls.predictions(hidden[batch["words"]])
    return cross_entropy(words, batch["labels"]) + cross_entropy(pairs, batch["is_random_next"])


def classify_batch(rows: Rows) -> Batch:
    mask = rows["mask"]
    return _unpadded(rows, "ids", "positions") | {
        "gathered": _gathered(rows, rows["indices"], mask),
        "labels": tensor(rows["labels"][mask]),
    }


def classify_loss(model: Module, batch: Batch) -> Tensor:
    pooled = model.pre_classifier(_encode(model.distilbert, batch)).relu()
    return cross_entropy(model.classifier(dropout(pooled, rate_of(model.dropout))), batch["labels"])


def qa_batch(rows: Rows) -> Batch:
    is_real = rows["tokens.segment_ids"] > 0
    window = (rows["tokens.positions"][is_real] == 0).cumsum() - 1
    bits = rows["labels"][rows["mask"]]
    spans = np.stack([np.flatnonzero(bits & 1), np.flatnonzero(bits & 2)], axis=1)
    outside = tensor(window != np.arange(len(spans))[:, None]).bool()
    return _unpadded(rows, "ids", "positions") | {"outside": outside, "labels": tensor(spans)}


def qa_loss(model: Module, batch: Batch) -> Tensor:
    logits = model.qa_outputs(_encode(model.distilbert, batch))
    return cross_entropy(torch.where(batch["outside"][..., None], -torch.inf, logits), batch["labels"])


def lm_batch(rows: Rows) -> Batch:
    labels = np.where(rows["mask"], rows["labels"], -100)
    return _unpadded(rows, "ids", "positions") | {"labels": tensor(labels[rows["tokens.segment_ids"] > 0])}


def lm_loss(model: Module, batch: Batch) -> Tensor:
    body = model.transformer
    x = dropout(body.wte(batch["ids"]) + body.wpe(batch["positions"]), rate_of(body.drop))
    return cross_entropy(model.lm_head(layers.gpt2(body, x, batch["packing"])), batch["labels"])


def translate_batch(rows: Rows) -> Batch:
    return {
        "source": _unpadded(rows, "ids", of="source"),
        "target": _unpadded(rows, "ids", of="target"),
        "labels": tensor(rows["labels"][rows["target.segment_ids"] > 0]),
    }


def translate_loss(model: Module, batch: Batch) -> Tensor:
    source = batch["source"]
    target = batch["target"]
    encoded = Encoded(layers.t5(model.encoder, source["ids"], source["packing"]), source["packing"])
    x = layers.t5(model.decoder, target["ids"], target["packing"], encoded)
    return cross_entropy(model.lm_head(x * x.shape[1] ** -0.5), batch["labels"])


LOSSES = {
    "bert-pretrain": (pretraining_batch, pretraining_loss),
    "classify": (classify_batch, classify_loss),
    "qa": (qa_batch, qa_loss),
    "lm": (lm_batch, lm_loss),
    "translate": (translate_batch, translate_loss),
}
