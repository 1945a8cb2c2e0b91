"""Questions from SQuAD's JSON, from flat tables, and from the TFRecords of run_squad.py."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from meshloom.data.config import DataConfig
from meshloom.readers.rows import Column, Row
from meshloom.tasks.shared import bert_features
from meshloom.tasks.shared.faults import NoMatch, Unlabelled, WrongOffset, nearest_match
from meshloom.tasks.shared.labels import label_cell
from meshloom.tokenization.tokenizer import Tokenizer

_START = Column("answer's start", "", ("answer_start",))
_IMPOSSIBLE = Column("flag for no answer", "", ("is_impossible",))


class Answer(NamedTuple):
    text: str
    start: int
    """In characters."""


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    context: str
    answers: list[Answer]


def qa_columns(data: DataConfig) -> tuple[Column, Column, Column]:
    return (
        data.text_column("question", ("question", "query")),
        data.pair_column("context", ("context", "passage", "paragraph", "text")),
        data.label_column("answers", ("answers", "answer", "answer_text")),
    )


def question_and_context(row: Row, data: DataConfig) -> tuple[str, str]:
    question, context, _ = qa_columns(data)
    return row.text(question).strip(), row.text(context)


def read_question(
    row: Row, data: DataConfig, notes: Counter[str], *, labelled: bool, may_be_blank: bool
) -> Question:
    text, context = question_and_context(row, data)
    stated = _answers(row, data, may_be_blank) if labelled else ()
    answers = [Answer(answer, _locate(row, answer, start, context, data, notes)) for answer, start in stated]
    id_ = data.id_of(row)
    return Question(str(row.number if id_ is None else id_), text, context, answers)


def _answers(row: Row, data: DataConfig, may_be_blank: bool) -> Iterator[tuple[str, Any]]:
    """Each with the start that is stated for it."""
    given = label_cell(row, qa_columns(data)[2])
    impossible = row.find(_IMPOSSIBLE)
    if impossible and str(row.fields.get(impossible)).lower() in ("true", "1"):
        return
    if given is None:
        raise Unlabelled(f"{row.location}: the answer is missing.")
    if isinstance(given, dict) and isinstance(given.get("text"), list):  # As `datasets` has them.
        texts = given["text"]
        starts = given.get("answer_start")
        if not isinstance(starts, list) or len(starts) != len(texts):
            starts = [None for _ in texts]
        given = [{"text": text, "answer_start": start} for text, start in zip(texts, starts, strict=True)]
    elif not isinstance(given, list | dict):
        given = {"text": given, "answer_start": row.get(_START) if row.find(_START) else None}
    for answer in given if isinstance(given, list) else [given]:
        answer = answer if isinstance(answer, dict) else {"text": answer}
        if text := row.as_text(answer.get("text"), "answer").strip():
            yield text, answer.get("answer_start")
        elif not may_be_blank:
            raise Unlabelled(
                f"{row.location}: the answer is blank. If there is none, use --set task.no_answer=true."
            )


def _locate(row: Row, text: str, stated: Any, context: str, data: DataConfig, notes: Counter[str]) -> int:
    if text not in context:
        raise NoMatch(f"{row.location}: the answer {text[:60]!r} is not in its context.")
    if stated in (None, ""):
        return context.index(text)
    digits = str(stated).strip().removesuffix(".0")
    start = int(digits) if digits.isdecimal() and len(digits) < 12 else len(context)
    start += len(context[start:]) - len(context[start:].lstrip())
    if context.startswith(text, start):
        return start
    if data.wrong_offsets != "nearest":
        raise WrongOffset(
            f"{row.location}: answer_start is {stated}, where the context has "
            f"{context[start : start + len(text)][:60]!r} and not the answer {text[:60]!r}."
        )
    notes["offsets moved to the nearest match"] += 1
    return nearest_match(context, text, start) or 0


class Tokenised(NamedTuple):
    question: Question
    question_ids: list[int]
    context_ids: list[int]
    offsets: np.ndarray
    """The first character of each of the context's tokens, and the one after its last."""


def from_features(row: Row, tokenizer: Tokenizer, *, number: int, labelled: bool) -> Tokenised:
    """A record is one window, without text. Its context is what its tokens spell."""
    tokens, types = bert_features.tokens_and_types(row, tokenizer)
    context_start = types.index(1) if 1 in types else len(tokens)
    question_ids = tokens[1 : context_start - 1]
    context = tokens[context_start:-1]
    text = ""
    offsets = []
    for piece in map(tokenizer.spell, context):
        if text and not piece.startswith("##"):
            text += " "
        piece = piece.removeprefix("##")
        offsets.append((len(text), len(text) + len(piece)))
        text += piece
    answers = []
    if labelled:
        start = int(bert_features.single(row, "start_positions"))
        end = int(bert_features.single(row, "end_positions"))
        if (start, end) != (0, 0):
            if not context_start <= start <= end < context_start + len(context):
                raise row.error(
                    f"the answer, tokens {start} to {end}, is not in the context. Write it again."
                )
            left = offsets[start - context_start][0]
            right = offsets[end - context_start][1]
            answers = [Answer(text[left:right], left)]
    id_ = str(int(bert_features.single(row, "unique_ids", default=number)))
    question = Question(id_, tokenizer.decode(question_ids), text, answers)
    return Tokenised(question, question_ids, context, np.reshape(offsets, (-1, 2)))


def has_unanswerable(rows: Iterable[Row], tokenizer: Tokenizer) -> bool:
    """Whether these records are of any question that has no answer, as opposed to windows that miss it.

    Google's code sets is_impossible only for the first kind. The Model Garden's sets it for both, so the
    other windows of the question decide.
    """
    answerable = set()
    questions = set()
    for row in rows:
        question, question_ids, _, _ = from_features(row, tokenizer, number=0, labelled=True)
        questions.add(tuple(question_ids))
        if question.answers or not bert_features.single(row, "is_impossible", default=1):
            answerable.add(tuple(question_ids))
    return questions != answerable


def is_next_window(row: Row, previous: Row) -> bool:
    """Of one question's records, all but the last are full."""
    if not (bert_features.is_tokenised(row) and bert_features.is_tokenised(previous)):
        return False
    return all(previous.fields["input_mask"]) and _question_ids(row) == _question_ids(previous)


def _question_ids(row: Row) -> list[int]:
    types = row.fields["segment_ids"]
    return row.fields["input_ids"][: types.index(1) if 1 in types else None]


def joined(question: Question, window: Question) -> Question:
    """With the context and the answer of its next window after its own."""
    shift = len(question.context)
    answers = question.answers or [Answer(text, start + shift) for text, start in window.answers]
    return replace(question, context=question.context + window.context, answers=answers)
