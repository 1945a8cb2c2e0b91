"""Pairs that are tokenised already, as in the TFRecords of Tensor2Tensor, MLPerf and SeqIO."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from meshloom.errors import InputError
from meshloom.readers.rows import Column, Row
from meshloom.tokenization.tokenizer import Tokenizer

_OF_PACKED_RECORDS = ("targets_segmentation", "targets_segment_ids")


class PairIds(NamedTuple):
    source: Sequence[int]
    target: Sequence[int]
    location: str

    def trimmed(self, tokenizer: Tokenizer, *, first: list[int]) -> "PairIds":
        """Without padding, end tokens and the model's `first` ids, as a text's ids are."""
        source = self._trimmed(self.source, tokenizer, first)
        target = self._trimmed(self.target, tokenizer, first)
        return PairIds(source, target, self.location)

    def _trimmed(self, ids: Sequence[int], tokenizer: Tokenizer, first: list[int]) -> Sequence[int]:
        for extreme in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= extreme < tokenizer.size:
                raise InputError(
                    f"{self.location}: the id {extreme} is outside the vocabulary of {tokenizer.size:,} "
                    f"tokens of {tokenizer.name}. Use the model or --tokenizer that the file was made for."
                )
        endings = (tokenizer.find("pad"), tokenizer.end)
        length = len(ids)
        while length and ids[length - 1] in endings:
            length -= 1
        start = len(first) if list(ids[: len(first)]) == first else 0
        return ids[start:length]


def find_ids(row: Row, source: Column, target: Column | None) -> PairIds | None:
    """None if the source is not a list of ids."""
    source_ids = row.get(source)
    if not _are_ids(source_ids):
        return None
    if packing := [name for name in _OF_PACKED_RECORDS if name in row.fields]:
        raise row.error(
            f"{packing[0]} says that several pairs are packed in this record. Write one pair in each."
        )
    target_ids = row.get(target) if target else []
    if not _are_ids(target_ids):
        raise row.error(
            "the input is a list of ids, and the target is not. Choose two of a kind, "
            "with data.text_field and data.label_field."
        )
    return PairIds(source_ids, target_ids, row.location)


def with_listed_ids(row: Row) -> Row:
    """Beside a text, a TFRecord's single number is no list. But SeqIO's may be the id of a single token."""
    singles = [
        name for name, x in row.fields.items() if isinstance(x, int) and f"{name}_pretokenized" in row.fields
    ]
    return row._replace(fields={**row.fields, **{name: [row.fields[name]] for name in singles}})


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}
