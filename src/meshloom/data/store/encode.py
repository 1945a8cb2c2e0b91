"""From passages and records to the columns of a shard."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from meshloom.data.grouping import grouped
from meshloom.data.store.bert_records import encode_records
from meshloom.data.store.manifest import Columns
from meshloom.errors import InputError
from meshloom.readers.documents import Passage, Source
from meshloom.readers.formats.tfrecord import Record, TfRecords
from meshloom.tokenization.chunks import split_text
from meshloom.tokenization.tokenizer import Tokenizer

SHARD_SIZE = 16 << 20  # Characters of text, or bytes of records. It enters a store's fingerprint.
_ENCODE_SIZE = 1 << 19


class Chunk(NamedTuple):
    """What will become one shard. It is named by its content, which is far cheaper to hash than to encode."""

    name: str
    encode: Callable[[], Columns]


def kind_of(sources: Sequence[Source]) -> str:
    kinds = {"bert-records" if isinstance(source, TfRecords) else "text": source for source in sources}
    if len(kinds) > 1:
        raise InputError(
            f"{kinds['bert-records'].path} holds TFRecords and {kinds['text'].path} holds text, which cannot "
            "be mixed. Name files of one kind, for example with a glob."
        )
    return next(iter(kinds))


def passages(sources: Iterable[Source]) -> Iterator[Passage]:
    return (each for source in sources if not isinstance(source, TfRecords) for each in source.passages())


def _records(sources: Iterable[Source]) -> Iterator[Record]:
    return (record for source in sources if isinstance(source, TfRecords) for record in source.records())


def chunks(sources: Sequence[Source], tokenizer: Tokenizer) -> Iterator[Chunk]:
    def name(contents: Iterable[bytes]) -> str:
        digest = hashlib.sha256(tokenizer.fingerprint.encode())
        for content in contents:
            digest.update(len(content).to_bytes(8) + content)
        return digest.hexdigest()[:24]

    if kind_of(sources) == "text":
        for lines in grouped(passages(sources), SHARD_SIZE, size=_passage_size):
            contents = (f"{line.opens_document}{line.ids}{line.text}".encode() for line in lines)
            yield Chunk(name(contents), functools.partial(_encode_text, lines, tokenizer))
    else:
        for records in grouped(_records(sources), SHARD_SIZE, size=lambda record: len(record.payload) + 16):
            contents = (record.payload for record in records)
            yield Chunk(name(contents), functools.partial(encode_records, records, tokenizer))


def _passage_size(passage: Passage) -> int:
    return len(passage.text) + 4 * len(passage.ids) + 16


def _encode_text(lines: Sequence[Passage], tokenizer: Tokenizer) -> Columns:
    numbered = (
        (index, piece, number > 0 or not line.opens_document)
        for index, line in enumerate(lines)
        for number, piece in enumerate(split_text(line.text))
    )
    parts = []
    lengths = np.zeros(len(lines), np.int64)
    for group in grouped(numbered, _ENCODE_SIZE, size=lambda item: len(item[1]) + 16):
        indices, texts, continues = zip(*group, strict=True)
        encoded = tokenizer.encode_parts(texts, continues)
        encoded = [_given_ids(lines[i], tokenizer) or ids for i, ids in zip(indices, encoded, strict=True)]
        parts.append(np.fromiter(itertools.chain.from_iterable(encoded), tokenizer.dtype))
        np.add.at(lengths, list(indices), [len(ids) for ids in encoded])
    tokens = np.concatenate(parts)
    starts = np.cumsum(lengths) - lengths
    starts_line = np.zeros(len(tokens), bool)
    starts_line[starts[lengths > 0]] = True
    documents = starts[[line.opens_document for line in lines]].astype("<u4")
    return {"tokens": tokens, "starts_line": starts_line, "documents": documents}


def _given_ids(line: Passage, tokenizer: Tokenizer) -> list[int]:
    if line.ids and not 0 <= min(line.ids) <= max(line.ids) < tokenizer.size:
        outside = next(id_ for id_ in line.ids if not 0 <= id_ < tokenizer.size)
        raise InputError(
            f"{line.path}:{line.line}: the id {outside} is outside the vocabulary of {tokenizer.size:,} "
            f"tokens of {tokenizer.name}. Give --tokenizer the one that made these ids."
        )
    return list(line.ids)
