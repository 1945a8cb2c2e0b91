"""A dataset's texts, each tokenised and stored once, and which of them belong together."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from meshloom.data.grouping import grouped
from meshloom.pretrained.sentence.config import Role, SentenceConfig
from meshloom.retrieve.inputs import TextInput, encode_texts
from meshloom.retrieve.passages import Passage
from meshloom.storage.cache import Entry
from meshloom.tasks.search.features import text_hash
from meshloom.tasks.search.records import Record
from meshloom.tasks.shared.sequences import Example
from meshloom.tokenization.tokenizer import Tokenizer

_CHARACTERS_AT_ONCE = 1 << 20


class Judgements(NamedTuple):
    """Each has a query, a document and a label. The first two are numbers of items.

    An item is a text. Only where BEIR's ids are kept can several items have the same one.
    """

    queries: np.ndarray
    documents: np.ndarray
    labels: np.ndarray
    pools: np.ndarray
    """Those that share one are of one list, and so share its negatives."""
    corpus: np.ndarray
    """For BEIR, all the documents, in the order in which trec_eval breaks ties."""
    texts: np.ndarray
    """The number of each item's text."""

    @classmethod
    def read(cls, entry: Entry) -> "Judgements":
        queries, documents, pools = entry.rows("judgements", np.int64, (3,))[:].T
        return cls(
            queries,
            documents,
            entry.array("relevance", float),
            pools,
            entry.array("corpus", np.int64),
            entry.array("texts", np.int64),
        )


class TextEncoder:
    def __init__(
        self, config: SentenceConfig, tokenizer: Tokenizer, notes: Counter[str], *, length: int
    ) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._notes = notes
        self._length = length

    def __call__(
        self, texts: Sequence[str], role: Role | None, *, prompt: str | None = None
    ) -> list[TextInput]:
        prompt = self._config.prompt_for(role) if prompt is None else prompt
        prompted = [prompt + text for text in texts]
        return encode_texts(prompted, self._tokenizer, self._config, prompt=prompt, length=self.length(role))

    def example(self, text: TextInput, role: Role | None) -> Example:
        self._notes[f"texts truncated to {self.length(role)} tokens"] += text.is_truncated
        return Example(text.ids, [], [text.position], [0])

    def length(self, role: Role | None) -> int:
        own = {"query": self._config.query_length, "document": self._config.document_length, None: None}
        return own[role] or self._length


class TextWriter:
    """It gives each new text as an example, and appends the judgements to the entry as it goes.

    Texts are the same if their tokens are. With `by_id`, each id is an item of its own.
    """

    def __init__(self, entry: Entry, encoder: TextEncoder, *, symmetric: bool, by_id: bool) -> None:
        self._entry = entry
        self._encoder = encoder
        self._roles: tuple[Role | None, Role | None] = (None, None) if symmetric else ("query", "document")
        self._by_id = by_id
        self._texts: dict[int, int] = {}
        self._items: dict[tuple[int, str], int] = {}
        self._new: list[Example] = []
        self._records = 0

    def records(self, records: Iterable[Record]) -> Iterator[Example]:
        query_role, document_role = self._roles
        for group in grouped(records, _CHARACTERS_AT_ONCE, size=_characters):
            queries = self._number(
                [(each.query, each.id and f"query {each.id}") for each in group], query_role
            )
            listed = [document for record in group for document in record.documents]
            documents = self._number([(each.text, each.id) for each in listed], document_role)
            rows = []
            for record, query in zip(group, queries, strict=True):
                self._records += 1
                pool = query if record.is_judgement else -self._records
                rows += [(query, pool)] * len(record.documents)
            self._entry.append("judgements", np.insert(np.array(rows, np.int64), 1, documents, axis=1))
            self._entry.append("relevance", np.array([each.label for each in listed], float))
            yield from self._taken()

    def corpus(self, passages: Iterable[Passage]) -> Iterator[Example]:
        by_id: dict[str, int] = {}
        for group in grouped(passages, _CHARACTERS_AT_ONCE, size=lambda passage: 100 + len(passage.text)):
            numbers = self._number([(each.full_text, each.id) for each in group], "document")
            by_id |= dict(zip((each.id for each in group), numbers, strict=True))
            yield from self._taken()
        self._entry.append("corpus", np.array([by_id[id_] for id_ in sorted(by_id, reverse=True)], np.int64))

    def _number(self, texts: Sequence[tuple[str, str]], role: Role | None) -> list[int]:
        distinct = list(dict.fromkeys(texts))
        numbers = {}
        for (text, id_), each in zip(
            distinct, self._encoder([text for text, _ in distinct], role), strict=True
        ):
            key = text_hash(array("i", [each.position, *each.ids]).tobytes())
            if key not in self._texts:
                self._texts[key] = len(self._texts)
                self._new.append(self._encoder.example(each, role))
            numbers[text, id_] = self._item(self._texts[key], id_) if self._by_id else self._texts[key]
        return [numbers[each] for each in texts]

    def finish(self) -> None:
        texts = [text for text, _ in self._items] if self._by_id else np.arange(len(self._texts))
        self._entry.append("texts", np.array(texts, np.int64))
        self._entry.facts["judgements"] = self._entry.digest("judgements", "relevance")

    def _item(self, text: int, id_: str) -> int:
        return self._items.setdefault((text, id_), len(self._items))

    def _taken(self) -> list[Example]:
        new, self._new = self._new, []
        return new


def _characters(record: Record) -> int:
    return 100 + len(record.query) + sum(len(each.text) for each in record.documents)
