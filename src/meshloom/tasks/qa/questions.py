"""Questions from SQuAD's JSON, from flat tables, and from the TFRecords of run_squad.py."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from meshloom.data.corpus import DataConfig
from meshloom.readers.rows import Column, Row
from meshloom.tasks.shared import bert_features
from meshloom.tokenization.tokenizer import Tokenizer

_ID = Column("id", "", ("id",))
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


def question_and_context(row: Row, data: DataConfig) -> tuple[str, str]:
    question = row.text(data.text_column("question", ("question", "query")))
    context = row.text(data.pair_column("context", ("context", "passage", "paragraph", "text")))
    return question.strip(), context


def read_question(row: Row, data: DataConfig, *, number: int, labelled: bool, may_be_blank: bool) -> Question:
    text, context = question_and_context(row, data)
    answers = list(_answers(row, data, context, may_be_blank)) if labelled else []
    id_ = row.get(_ID) if row.find(_ID) else number
    return Question(str(id_), text, context, answers)


def _answers(row: Row, data: DataConfig, context: str, may_be_blank: bool) -> Iterator[Answer]:
    given: Any = row.get(data.label_column("answers", ("answers", "answer", "answer_text")))
    impossible = row.find(_IMPOSSIBLE)
    if impossible and str(row.fields.get(impossible)).lower() in ("true", "1"):
        return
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
            yield Answer(text, _locate(row, text, answer.get("answer_start"), context))
        elif not may_be_blank:
            raise row.error(
                "the answer is blank. Add it, or if this question has none, use --set task.no_answer=true."
            )


def _locate(row: Row, text: str, stated: Any, context: str) -> int:
    if stated in (None, ""):
        if text not in context:
            raise row.error(f"the answer {text[:60]!r} is not in its context. Copy it from there exactly.")
        return context.index(text)
    digits = str(stated).strip().removesuffix(".0")
    start = int(digits) if digits.isdecimal() and len(digits) < 12 else len(context)
    start += len(context[start:]) - len(context[start:].lstrip())
    if not context.startswith(text, start):
        raise row.error(
            f"answer_start is {stated}, where the context has {context[start : start + len(text)][:60]!r} "
            f"and not the answer {text[:60]!r}. It counts characters from 0. Correct it, or leave it out."
        )
    return start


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
