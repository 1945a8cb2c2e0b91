"""A record as words with tags: from lists of both, or from raw text."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from meshloom.data.config import DataConfig
from meshloom.readers.rows import Column, Row
from meshloom.tasks.shared.faults import SkippedLabel, Unlabelled
from meshloom.tasks.shared.labels import Labels, label_cell, list_in, normalize_label
from meshloom.tasks.shared.metrics import entities
from meshloom.tokenization.tokenizer import Tokenizer

_WORDS = ("tokens", "words", "text", "sentence")
_TAGS = ("ner_tags", "tags", "labels", "label", "ner", "upos")
_WORD = re.compile(r"\w+(?:[-.]\w+)*|['\u2019]s\b|\S")
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")


@dataclass(frozen=True)
class Sentence:
    words: list[str]
    text: str | None = None
    """If it came as raw text."""
    offsets: Sequence[tuple[int, int]] = ()
    """Of each word in that text."""
    pieces: list[list[int]] | None = None
    """Each word's tokens, if the text was tokenised as a whole."""


def word_columns(data: DataConfig) -> tuple[Column, Column]:
    return data.text_column("words", _WORDS), data.label_column("tags", _TAGS)


def read_words(row: Row, data: DataConfig, *, labelled: bool) -> Sentence:
    words = row.get(word_columns(data)[0])
    if isinstance(words, list):
        return Sentence([row.as_text(word, "word") for word in words])
    text = row.text(word_columns(data)[0])
    if labelled or list_in(text) is not None:
        return Sentence(_items(text))
    found = list(_WORD.finditer(text))
    return Sentence([word[0] for word in found], text, [word.span() for word in found])


def read_tags(row: Row, data: DataConfig, known: Labels) -> list[str]:
    tags = label_cell(row, word_columns(data)[1])
    if tags is None:
        raise Unlabelled(f"{row.location}: the tags are missing.")
    tags = _items(tags) if isinstance(tags, str) else tags
    if not isinstance(tags, list):
        raise row.error(f"the tags are {str(tags)[:40]}. Give a list, with one for each word.")
    names = schema_names(row, data)
    tags = [normalize_label(known.named(tag, names), row) for tag in tags]
    if not set(data.skip_labels).isdisjoint(tags):
        raise SkippedLabel
    return [tag[0].upper() + tag[1:] if re.match(r"(o$|[bi]-.)", tag) else tag for tag in tags]


def schema_names(row: Row, data: DataConfig) -> Sequence[str]:
    if not row.class_names or data.is_legacy:
        return ()
    return row.class_names.get(row.find(word_columns(data)[1]) or "", ())


def tokenised_whole(text: str, tokenizer: Tokenizer) -> Sentence:
    """The tokens that `transformers` gives the text, grouped into runs of letters and digits, and signs."""
    offsets: list[tuple[int, int]] = []
    pieces: list[list[int]] = []
    for id_, (start, end) in zip(*tokenizer.encode_with_offsets(text), strict=True):
        start = end - len(text[start:end].lstrip())
        is_space = start == end
        is_inside = bool(offsets) and (start < offsets[-1][1] or _is_inside_word(text, start))
        if pieces and (is_space or is_inside):
            pieces[-1].append(id_)
        else:
            pieces.append([id_])
            offsets.append((start, end))
        if not is_space:
            first, last = offsets[-1]
            offsets[-1] = (first, max(last, start + len(text[start:end].rstrip())))
    return Sentence([text[start:end] for start, end in offsets], text, offsets, pieces)


def to_iob2(tags: list[str]) -> list[str]:
    """IOB1, in which an entity may start with I-, as IOB2."""
    starts = {start for _, start, _ in entities(tags) if tags[start].startswith("I-")}
    return [f"B{tag[1:]}" if number in starts else tag for number, tag in enumerate(tags)]


def _is_inside_word(text: str, index: int) -> bool:
    around = text[max(index - 1, 0) : index + 1]
    are_letters = len(around) == 2 and all(unicodedata.category(each)[0] in "LMN" for each in around)
    return are_letters and not _UNSPACED.search(around)


def _items(cell: str) -> list[str]:
    """The words of a cell, or the items of a list as pandas writes one there."""
    items = list_in(cell)
    return cell.split() if items is None else list(map(str, items))
