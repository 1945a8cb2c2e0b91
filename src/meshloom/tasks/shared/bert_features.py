"""The TFRecords of Google's run_classifier.py and run_squad.py, which hold tokens in place of text."""

from meshloom.readers.rows import Row
from meshloom.tokenization.tokenizer import Tokenizer


def is_tokenised(row: Row) -> bool:
    return "input_ids" in row.fields and "segment_ids" in row.fields


def tokens_and_types(row: Row, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Without their padding, which only the mask can tell."""
    ids, mask, types = (_whole_numbers(row, name) for name in ("input_ids", "input_mask", "segment_ids"))
    length = sum(mask)
    if not len(ids) == len(mask) == len(types):
        raise row.error("input_ids, input_mask and segment_ids differ in length. Write the file again.")
    if not length or mask != [1] * length + [0] * (len(mask) - length) or not set(types) <= {0, 1}:
        raise row.error(
            "input_mask must be ones and then zeros, and segment_ids 0 or 1. Write the file again."
        )
    if outside := [id_ for id_ in ids[:length] if not 0 <= id_ < tokenizer.size]:
        raise row.error(
            f"input_ids holds the id {outside[0]}, outside the vocabulary of {tokenizer.size:,} tokens of "
            f"{tokenizer.name}. Use the model or --tokenizer that the file was made for."
        )
    if ids[0] != tokenizer.special("cls"):
        raise row.error(
            f"input_ids starts with {ids[0]}, which is not the [CLS] of {tokenizer.name}. "
            "Use the model or --tokenizer that the file was made for."
        )
    return ids[:length], types[:length]


def single(row: Row, name: str, *, default: int | None = None) -> float:
    values = row.fields.get(name, [default])
    values = values if isinstance(values, list) else [values]
    if len(values) != 1 or not isinstance(values[0], int | float):
        raise row.error(f"the feature {name!r} must hold one number; this record has {sorted(row.fields)}.")
    return values[0]


def _whole_numbers(row: Row, name: str) -> list[int]:
    values = row.fields.get(name)
    if not isinstance(values, list) or any(type(value) is not int for value in values):
        raise row.error(f"the feature {name!r} must be a list of whole numbers. Write the file again.")
    return values
