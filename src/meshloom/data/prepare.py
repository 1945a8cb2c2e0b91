"""Turning files into a token store, a shard at a time, so that memory does not grow with the corpus."""

import itertools
import logging
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from meshloom.data.bert_records import encode_records
from meshloom.data.sources import Source
from meshloom.data.store import Columns, is_store, write_manifest, write_shard
from meshloom.data.text import Passage, pieces
from meshloom.data.tfrecord import Record, TfRecords
from meshloom.data.tokenizer import Tokenizer
from meshloom.errors import InputError

log = logging.getLogger(__name__)
T = TypeVar("T")

SHARD_SIZE = 16 << 20  # Characters of text, or bytes of records.
_ENCODE_SIZE = 1 << 19


def prepare(sources: Sequence[Source], tokenizer: Tokenizer, folder: Path) -> None:
    """Write a store to `folder`, which appears complete or not at all."""
    draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}")
    try:
        shards = []
        for number, columns in enumerate(_encode(sources, tokenizer)):
            shards.append(write_shard(draft / f"{number:05}.bin", columns))
            if number % 16 == 15:
                log.info("Prepared %s tokens so far.", f"{sum(shard.tokens for shard in shards):,}")
        tokenizer.save(draft)
        write_manifest(draft, shards, kind=kind_of(sources), tokenizer=tokenizer.fingerprint)
        try:
            draft.rename(folder)
        except OSError:
            if not is_store(folder):  # Otherwise another job has just prepared the same thing.
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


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
    return (each for source in sources if isinstance(source, TfRecords) for each in source.records())


def _encode(sources: Sequence[Source], tokenizer: Tokenizer) -> Iterator[Columns]:
    if kind_of(sources) == "text":
        for texts in _chunks(passages(sources), SHARD_SIZE, size=lambda passage: len(passage.text) + 16):
            yield _encode_text(texts, tokenizer)
    else:
        for records in _chunks(_records(sources), SHARD_SIZE, size=lambda record: len(record.payload) + 16):
            yield encode_records(records, tokenizer)


def _encode_text(lines: Sequence[Passage], tokenizer: Tokenizer) -> Columns:
    numbered = ((index, piece) for index, line in enumerate(lines) for piece in pieces(line.text))
    parts, lengths = [], np.zeros(len(lines), np.int64)
    for chunk in _chunks(numbered, _ENCODE_SIZE, size=lambda item: len(item[1]) + 16):
        encoded = tokenizer.encode([text for _, text in chunk])
        parts.append(np.fromiter(itertools.chain.from_iterable(encoded), tokenizer.dtype))
        np.add.at(lengths, [index for index, _ in chunk], [len(ids) for ids in encoded])
    tokens, starts = np.concatenate(parts), np.cumsum(lengths) - lengths
    starts_line = np.zeros(len(tokens), bool)
    starts_line[starts[lengths > 0]] = True
    documents = starts[[line.opens_document for line in lines]].astype("<u4")
    return {"tokens": tokens, "starts_line": starts_line, "documents": documents}


def _chunks(items: Iterable[T], limit: int, *, size: Callable[[T], int]) -> Iterator[list[T]]:
    chunk, total = [], 0
    for item in items:
        chunk.append(item)
        if (total := total + size(item)) >= limit:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk
