"""The task: a question's context in sliding windows, and the loss on where its answer starts and ends."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from meshloom.errors import require
from meshloom.models.config import Head
from meshloom.models.heads import Classifier
from meshloom.models.registry import FAMILIES
from meshloom.nn.context import Context, gather
from meshloom.readers.rows import Row
from meshloom.readers.tables import Table
from meshloom.settings import FREE
from meshloom.tasks.qa.questions import (
    Question,
    Tokenised,
    from_features,
    has_unanswerable,
    is_next_window,
    joined,
    question_and_context,
    read_question,
)
from meshloom.tasks.qa.spans import Window, best_spans, squad_scores
from meshloom.tasks.shared.batches import Batch, blank_row
from meshloom.tasks.shared.bert_features import is_tokenised
from meshloom.tasks.shared.losses import counts, masked_sum
from meshloom.tasks.shared.metrics import softmax
from meshloom.tasks.shared.sequences import Example, Sequences
from meshloom.tasks.task import Dataset, Features, Mode, Objective, Prediction, Records, Scores, Task
from meshloom.tokenization.template import Template
from meshloom.tokenization.tokenizer import Tokenizer
from meshloom.training.evaluation import Evaluation, Outputs
from meshloom.training.metrics import Loss, Metrics

# The bits of a token's label.
_STARTS = 1
_ENDS = 2


@dataclass(frozen=True, kw_only=True)
class QaConfig:
    overlap: int = 128
    max_question: int = 64
    max_answer: Annotated[int, FREE] = 30
    n_best: Annotated[int, FREE] = 20
    no_answer: Annotated[bool | None, FREE] = None
    no_answer_threshold: Annotated[float, FREE] = 0.0

    def __post_init__(self) -> None:
        require(self.overlap >= 0, f"task.overlap is {self.overlap}. It must be 0 or more.")
        for name in ("max_question", "max_answer", "n_best"):
            require(getattr(self, name) > 0, f"task.{name} is {getattr(self, name)}. It must be 1 or more.")


class QaFeatures(Features[QaConfig]):
    def texts(self, table: Table) -> list[str]:
        texts = (text for row in table.rows for text in question_and_context(row, self.data))
        return list(dict.fromkeys(texts))

    def resolve(self, records: Records, tokenizer: Tokenizer, head: Head | None) -> Self:
        assert isinstance(records, Table)
        if self.config.no_answer is not None:
            return self
        windows = filter(is_tokenised, records.rows)
        texts = itertools.filterfalse(is_tokenised, records.rows)
        questions = (self._question(row, 0, labelled=True) for row in texts)
        some_lack_one = has_unanswerable(windows, tokenizer) or not all(each.answers for each in questions)
        return self.with_config(replace(self.config, no_answer=some_lack_one))

    def dataset(self, records: Records, tokenizer: Tokenizer, mode: Mode) -> Dataset:
        assert isinstance(records, Table)
        questions: list[tuple[Question, list[Window]]] = []
        template = Template(tokenizer, pair=True)
        notes = Counter[str]()

        def all_examples() -> Iterator[Example]:
            for tokenised in self._tokenised(records.rows, tokenizer, labelled=mode != "predict"):
                windows = list(self._windows(tokenised, template, tokenizer, notes))
                questions.append((tokenised.question, [window for _, window in windows]))
                yield from (example for example, _ in windows)

        examples = Sequences(all_examples(), length=self.data.length)
        if mode != "predict":  # That gives a row for each record.
            questions = _whole_questions(questions, records.rows)
        summary = f"{len(questions):,} questions in {len(examples):,} windows"
        references = [[answer.text for answer in question.answers] for question, _ in questions]
        if mode != "predict":
            notes["without an answer"] = sum(not answers for answers in references)
        return Dataset(examples, examples.fingerprint, summary, questions, references, notes=notes)

    def blank_row(self) -> Batch:
        return blank_row(self.data.length, labels=self.data.length)

    def shown_labels(self, row: Batch, tokenizer: Tokenizer) -> Mapping[int, str]:
        words = {_STARTS: "start", _ENDS: "end", _STARTS | _ENDS: "start and end"}
        labels = row.labels_by_index().items()
        return {index: words[bits] if index else "no answer here" for index, bits in labels if bits}

    def _question(self, row: Row, number: int, *, labelled: bool) -> Question:
        return read_question(
            row, self.data, number=number, labelled=labelled, may_be_blank=bool(self.config.no_answer)
        )

    def _tokenised(self, rows: Sequence[Row], tokenizer: Tokenizer, *, labelled: bool) -> Iterator[Tokenised]:
        @functools.lru_cache(1)  # The questions about a context come together.
        def encode(context: str) -> tuple[list[int], Any]:
            ids, spans = tokenizer.encode_with_offsets(context)
            offsets = [_trimmed(context, *each) for each in spans]
            return ids, np.array(offsets, np.int32).reshape(-1, 2)

        for number, row in enumerate(rows):
            if is_tokenised(row):
                yield from_features(row, tokenizer, number=number, labelled=labelled)
            else:
                question = self._question(row, number, labelled=labelled)
                yield Tokenised(question, tokenizer.encode([question.text])[0], *encode(question.context))

    def _windows(
        self, tokenised: Tokenised, template: Template, tokenizer: Tokenizer, notes: Counter[str]
    ) -> Iterator[tuple[Example, Window]]:
        question, question_ids, context_ids, offsets = tokenised
        max_question = min(self.config.max_question, self.data.length // 2 - template.overhead + 1)
        notes[f"with the question truncated to {max_question} tokens"] += len(question_ids) > max_question
        question_ids = question_ids[:max_question]
        capacity = self.data.length - template.overhead - len(question_ids)
        overlap = min(self.config.overlap, capacity // 2)
        answer = np.zeros(0, int)  # Its tokens' positions in the context.
        if question.answers:
            text, start = question.answers[0]
            answer = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < start + len(text)))
        is_in_a_window = False
        for first in range(0, max(len(context_ids) - overlap, 1), capacity - overlap):
            ids, type_ids, (_, context_start) = template(question_ids, context_ids[first : first + capacity])
            ids = ids or [tokenizer.special("eos")]
            is_inside = answer.size > 0 and first <= answer[0] and answer[-1] < first + capacity
            start, end = (context_start - first + answer[[0, -1]]).tolist() if is_inside else (0, 0)
            labels = [0 for _ in ids]
            labels[start] |= _STARTS
            labels[end] |= _ENDS
            is_in_a_window |= is_inside
            example = Example(ids, type_ids, range(len(ids)), labels)
            yield example, Window(context_start, offsets[first : first + capacity])
        notes["with an answer that no window holds whole"] += bool(question.answers) and not is_in_a_window


class QaObjective(Objective[QaConfig]):
    @property
    def head(self) -> Head:
        return Head("qa")

    def __call__(self, model: Classifier, batch: Batch, ctx: Context) -> tuple[Metrics, Outputs]:
        logits = model(batch.tokens, ctx, batch.indices)
        # The starts have one softmax over each window's tokens, and the ends another.
        window = jnp.where(batch.mask, gather(batch.tokens.segment_ids, batch.indices), 0)
        in_same_window = (window[:, :, None] == window[:, None, :])[:, None]
        starts_and_ends = logits.swapaxes(1, 2)
        window_logits = jnp.where(in_same_window, starts_and_ends[:, :, None], -jnp.inf)
        losses = jax.nn.logsumexp(window_logits, axis=-1) - starts_and_ends
        is_label = jnp.stack([(batch.labels & bit) > 0 for bit in (_STARTS, _ENDS)], axis=1)
        return counts(batch.tokens) | {"loss": Loss(*masked_sum(losses, is_label))}, batch.outputs(logits)


class QaScores(Scores[QaConfig]):
    @property
    def names(self) -> Sequence[str]:
        at_best_threshold = ("best_f1", "best_exact_match") if self.config.no_answer else ()
        return ("f1", "exact_match", "loss", *at_best_threshold)

    def compute(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        predictions = self.predictions(dataset, evaluation.outputs)
        scores = squad_scores(predictions, dataset.references, no_answer=bool(self.config.no_answer))
        return {"examples": len(predictions), "windows": evaluation.figures["examples"], **scores}

    def predictions(self, dataset: Dataset, outputs: np.ndarray) -> list[Prediction]:
        assert isinstance(dataset.examples, Sequences)
        logits = iter(dataset.examples.by_example(outputs))
        return [
            self._predict(question, windows, [next(logits) for _ in windows])
            for question, windows in dataset.records
        ]

    def input_text(self, dataset: Dataset, number: int) -> str:
        question, _ = dataset.records[number]
        return question.text

    def _predict(self, question: Question, windows: list[Window], logits: list[np.ndarray]) -> Prediction:
        config = self.config
        spans = best_spans(windows, logits, count=config.n_best, max_tokens=config.max_answer)
        answers: list[Prediction] = [
            {"text": question.context[start:end], "start": start, "end": end} for _, start, end in spans
        ]
        answer_logits = [span.logit for span in spans]
        chosen = 0
        extra = {}
        if config.no_answer or not spans:
            # The window that holds the answer is the one that least favours its first token.
            null_logit = min(float(each[0].sum()) for each in logits)
            odds = null_logit - answer_logits[0] if spans else 1e9
            extra = {"no_answer_odds": odds}
            if odds > config.no_answer_threshold:
                chosen = -1
            answers.append({"text": "", "start": 0, "end": 0})
            answer_logits.append(null_logit)
        for answer, probability in zip(answers, softmax(np.array(answer_logits)).tolist(), strict=True):
            answer["score"] = probability
        best = dict(answers[chosen])
        ranked = sorted(answers, key=lambda answer: -answer["score"])
        return {"id": question.id, "prediction": best.pop("text"), **best, **extra, "answers": ranked}


QA = Task(
    name="qa",
    head="qa",
    config=QaConfig,
    features=QaFeatures,
    objective=QaObjective,
    scores=QaScores,
    default_model=FAMILIES["bert"].sizes["base"],
    default_length=384,
)


def _whole_questions(
    by_row: Sequence[tuple[Question, list[Window]]], rows: Sequence[Row]
) -> list[tuple[Question, list[Window]]]:
    """With the TFRecords of each question together, so that a window that misses the answer is not scored."""
    questions: list[tuple[Question, list[Window]]] = []
    for number, (question, windows) in enumerate(by_row):
        if number and is_next_window(rows[number], rows[number - 1]):
            start, earlier = questions.pop()
            shifted = [Window(first, offsets + len(start.context)) for first, offsets in windows]
            questions.append((joined(start, question), earlier + shifted))
        else:
            questions.append((question, windows))
    return questions


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """Some tokenizers count the space before a word as part of it."""
    if end > start + 1 and text[start].isspace():
        return start + 1, end
    return start, end
