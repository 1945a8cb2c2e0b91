"""For each recipe, how the tuned loop reads meshloom's packed rows, and its loss on them."""

from typing import Any

import numpy as np
import torch
import tuned_layers as layers
import tuned_rotary
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import cross_entropy
from torch_setup import region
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


@region
def _vocabulary_loss(head: Module, x: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(head(x), labels)


def _encode(body: Module, batch: Batch) -> Tensor:
    embeddings = body.embeddings
    x = embeddings.word_embeddings(batch["ids"]) + embeddings.position_embeddings(batch["positions"])
    if hasattr(embeddings, "token_type_embeddings"):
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
    words_loss = _vocabulary_loss(model.cls.predictions, hidden[batch["words"]], batch["labels"])
    return words_loss + cross_entropy(pairs, batch["is_random_next"])


def classify_batch(rows: Rows) -> Batch:
    mask = rows["mask"]
    return _unpadded(rows, "ids", "positions", "type_ids") | {
        "gathered": _gathered(rows, rows["indices"], mask),
        "labels": tensor(rows["labels"][mask]),
    }


def classify_loss(model: Module, batch: Batch) -> Tensor:
    if model.config.model_type == "modernbert":
        hidden = tuned_rotary.modernbert(model.model, batch["ids"], batch["positions"], batch["packing"])
        pooled = model.head(_means(hidden, batch))
    elif model.config.model_type == "bert":
        pooled = model.bert.pooler.dense(_encode(model.bert, batch)).tanh()
        pooled = dropout(pooled, rate_of(model.dropout))
    else:
        pooled = model.pre_classifier(_encode(model.distilbert, batch)).relu()
        pooled = dropout(pooled, rate_of(model.dropout))
    return cross_entropy(model.classifier(pooled), batch["labels"])


def _means(hidden: Tensor, batch: Batch) -> Tensor:
    """Of the example of each token that is read."""
    example = (batch["positions"] == 0).cumsum(0)
    is_member = (example[batch["gathered"].indices, None] == example).to(hidden.dtype)
    return is_member @ hidden / is_member.sum(1, keepdim=True)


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
    if model.config.model_type == "llama":
        hidden = tuned_rotary.llama(model.model, batch["ids"], batch["positions"], batch["packing"])
    else:
        body = model.transformer
        x = dropout(body.wte(batch["ids"]) + body.wpe(batch["positions"]), rate_of(body.drop))
        hidden = layers.gpt2(body, x, batch["packing"])
    return _vocabulary_loss(model.lm_head, hidden, batch["labels"])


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
    return _vocabulary_loss(model.lm_head, x * x.shape[1] ** -0.5, batch["labels"])


LOSSES = {
    "bert-pretrain": (pretraining_batch, pretraining_loss),
    "classify": (classify_batch, classify_loss),
    "qa": (qa_batch, qa_loss),
    "lm": (lm_batch, lm_loss),
    "translate": (translate_batch, translate_loss),
}
