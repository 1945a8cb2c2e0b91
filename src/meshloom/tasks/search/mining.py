"""Documents for each query from an index: hard negatives to train on, or candidates to rerank."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from meshloom.retrieve.retriever import Retriever
from meshloom.tasks.search.config import SearchConfig
from meshloom.tasks.search.records import Document, Record

log = logging.getLogger(__name__)

_QUERIES_AT_ONCE = 1024


def with_mined(
    records: Iterable[Record],
    retriever: Retriever,
    config: SearchConfig,
    notes: Counter[str],
    *,
    for_each_record: bool = False,
) -> Iterator[Record]:
    """The best passages that are not known, nor so close to a positive's score that they may be right too.

    They go to a query's first record, or `for_each_record` to each that is a list of its own.
    """
    records = list(records)
    known = _by_query(records)
    positives = {query: [text for text in labels if labels[text] > 0] for query, labels in known.items()}
    queries = [query for query in known if positives[query]]
    log.info("Searching the index for %s queries.", f"{len(queries):,}")
    mined = {}
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        group = queries[start : start + _QUERIES_AT_ONCE]
        vectors = retriever.question_vectors(group)
        hits = retriever.nearest(vectors, min(config.candidates, len(retriever.index)))
        limits = _limits(vectors, [positives[query] for query in group], retriever, margin=config.margin)
        for query, numbers, scores, limit in zip(group, *hits, limits, strict=True):
            texts = (retriever.index[number].full_text for number in numbers[scores <= limit])
            mined[query] = _first_new(texts, known[query], count=config.mined)
            notes[f"queries with fewer than {config.mined} mined negatives"] += (
                len(mined[query]) < config.mined
            )
    retriever.release()
    for record in records:
        negatives = mined.get(record.query, [])
        if record.is_judgement or not for_each_record:
            mined[record.query] = []
        yield record._replace(documents=[*record.documents, *(Document(text, 0) for text in negatives)])


def retrieved(
    records: Iterable[Record], retriever: Retriever, *, count: int
) -> Iterator[tuple[Record, list[float]]]:
    """Each query with what the index finds for it, best first, and the labels of what it does not find."""
    by_query = defaultdict[tuple[str, str], list[Record]](list)
    for record in records:
        by_query[record.id, record.query].append(record)
    log.info("Searching the index for %s queries.", f"{len(by_query):,}")
    hits = retriever([query for _, query in by_query], min(count, len(retriever.index)))
    retriever.release()
    judged_ids = {each.id for own in by_query.values() for record in own for each in record.documents}
    shares_ids = any(retriever.index[number].id in judged_ids for number in np.unique(hits.numbers))

    def key(id_: str, text: str) -> str:
        return id_ if shares_ids else _spaced(text)

    for own, numbers in zip(by_query.values(), hits.numbers, strict=True):
        judged = sorted((each for record in own for each in record.documents), key=lambda each: each.label)
        missed = {key(each.id, each.text): each.label for each in judged}
        documents = [
            Document(each.full_text, missed.pop(key(each.id, each.full_text), 0), each.id)
            for each in retriever.index.at(numbers)
        ]
        yield own[0]._replace(documents=documents), list(missed.values())


def _by_query(records: Sequence[Record]) -> dict[str, dict[str, float]]:
    """Each document's label."""
    known = defaultdict[str, dict[str, float]](dict)
    for record in records:
        labels = known[record.query]
        labels |= {text: max(label, labels.get(text, label)) for text, label, _ in record.documents}
    return known


def _limits(
    queries: np.ndarray, positives: Sequence[list[str]], retriever: Retriever, *, margin: float | None
) -> np.ndarray:
    """The most that each query's negatives may score (Moreira et al., 2024)."""
    if margin is None:
        return np.full(len(queries), np.inf)
    texts = list(dict.fromkeys(text for each in positives for text in each))
    vectors = dict(zip(texts, retriever.passage_vectors(texts).astype(np.float64), strict=True))
    worst = np.array(
        [min(query @ vectors[text] for text in each) for query, each in zip(queries, positives, strict=True)]
    )
    return worst - margin * np.abs(worst)


def _first_new(texts: Iterator[str], known: dict[str, float], *, count: int) -> list[str]:
    seen = set(map(_spaced, known))
    found: list[str] = []
    for text in texts:
        if _spaced(text) not in seen:
            seen.add(_spaced(text))
            found.append(text)
        if len(found) == count:
            break
    return found


def _spaced(text: str) -> str:
    """An index may have the same passage with other white space."""
    return " ".join(text.split())
