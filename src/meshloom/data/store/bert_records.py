"""The examples that Google's create_pretraining_data.py writes: sentence pairs with their masks in place."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from meshloom.data.store.manifest import Columns
from meshloom.readers.formats.tfrecord import Features, Record
from meshloom.tokenization.tokenizer import Tokenizer

_PER_TOKEN = ("input_ids", "input_mask", "segment_ids")
_PER_MASK = ("masked_lm_positions", "masked_lm_ids", "masked_lm_weights")
_FEATURES = (*_PER_TOKEN, *_PER_MASK, "next_sentence_labels")


def encode_records(records: Sequence[Record], tokenizer: Tokenizer) -> Columns:
    """The records as a store's columns, without their padding."""
    examples = [_parse(record, tokenizer) for record in records]
    columns = {name: np.concatenate([example[name] for example in examples]) for name in examples[0]}
    lengths = np.array([len(example["tokens"]) for example in examples])
    return columns | {"documents": (np.cumsum(lengths) - lengths).astype("<u4")}


def _parse(record: Record, tokenizer: Tokenizer) -> Columns:
    ids, mask, segments, positions, targets, weights, label = _checked_features(record, record.features())
    length = int(mask.sum())
    if length == 0 or not mask[:length].all():
        raise record.error("input_mask must be ones and then zeros. Write the file again.")
    positions = positions[weights > 0]
    targets = targets[weights > 0]
    if len(set(positions.tolist()) & set(range(length))) < len(positions):
        raise record.error(
            f"masked_lm_positions is {positions.tolist()}, but must name different positions among the "
            f"{length} tokens. Write the file again."
        )
    for name, values in (("input_ids", ids[:length]), ("masked_lm_ids", targets)):
        outside = values[(values < 0) | (values >= tokenizer.size)]
        if outside.size:
            raise record.error(
                f"{name} holds the id {outside[0]}, outside the vocabulary of {tokenizer.size:,} tokens of "
                f"{tokenizer.name}. Give --tokenizer the vocabulary that the file was made with."
            )
    tokens = ids[:length].astype(tokenizer.dtype)
    originals = tokens.copy()
    predicted = np.zeros(length, bool)
    originals[positions] = targets
    predicted[positions] = True
    return {
        "tokens": tokens,
        "originals": originals,
        "predicted": predicted,
        "second": segments[:length] == 1,
        "random_next": np.full(length, label[0] == 1),
    }


def _checked_features(record: Record, features: Features) -> list[NDArray[Any]]:
    if missing := [name for name in _FEATURES if name not in features]:
        raise record.error(
            f"no feature {missing[0]!r}; this record has {sorted(features)}. "
            "Use create_pretraining_data.py without its v2 feature names, or train from the text."
        )
    arrays = {name: np.array(features[name] or np.zeros(0, int)) for name in _FEATURES}
    for name, values in arrays.items():
        allowed_kinds = ("i", "f") if name == "masked_lm_weights" else ("i",)
        if values.dtype.kind not in allowed_kinds:
            raise record.error(f"feature {name!r} must be an int64 list. Write the file again.")
    for name in ("input_mask", "segment_ids", "masked_lm_weights", "next_sentence_labels"):
        if ((arrays[name] != 0) & (arrays[name] != 1)).any():
            raise record.error(f"feature {name!r} may hold only 0 and 1. Write the file again.")
    for group in (_PER_TOKEN, _PER_MASK):
        sizes = {name: len(arrays[name]) for name in group}
        if len(set(sizes.values())) > 1:
            raise record.error(f"these features differ in length: {sizes}. Write the file again.")
    if len(arrays["next_sentence_labels"]) != 1:
        raise record.error("feature 'next_sentence_labels' must hold one value. Write the file again.")
    return list(arrays.values())
