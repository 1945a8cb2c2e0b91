"""The task: a question's context in sliding windows, and the loss on where its answer starts and ends."""

import functools
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from meshloom.data.config import DataConfig
from meshloom.data.table import Table
from meshloom.errors import require
from meshloom.models.config import Head
from meshloom.models.heads import Classifier
from meshloom.models.registry import FAMILIES
from meshloom.nn.context import Context, gather
from meshloom.readers.rows import Column, Row
from meshloom.settings import FREE
from meshloom.storage.cache import Entry
from meshloom.tasks.features import Dataset, Features, Mode, Records
from meshloom.tasks.qa.questions import (
    Question,
    Tokenised,
    from_features,
    has_unanswerable,
    is_next_window,
    joined,
    qa_columns,
    question_and_context,
    read_question,
)
from meshloom.tasks.qa.spans import Window, best_spans, squad_scores
from meshloom.tasks.shared.batches import Batch, blank_row
from meshloom.tasks.shared.bert_features import is_tokenised
from meshloom.tasks.shared.faults import usable
from meshloom.tasks.shared.losses import counts, masked_sum
from meshloom.tasks.shared.metrics import softmax
from meshloom.tasks.shared.sequences import Example, Sequences, write_sequences
from meshloom.tasks.task import Objective, Prediction, Scores, Task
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
    @staticmethod
    def usual_columns(data: DataConfig) -> Sequence[Column]:
        return qa_columns(data)

    def texts(self, table: Table) -> Iterator[str]:
        seen: set[bytes] = set()
        for text in (text for row in table for text in question_and_context(row, self.data)):
            if (key := hashlib.sha256(text.encode()).digest()) not in seen:
                seen.add(key)
                yield text

    def resolve(self, records: Records, tokenizer: Tokenizer, head: Head | None) -> Self:
        assert isinstance(records, Table)

        def decide() -> QaConfig:
            texts = itertools.filterfalse(is_tokenised, records)
            read = functools.partial(self._question, notes=Counter(), labelled=True)
            unanswered = sum(
                not question.answers for _, question in usable(texts, read, self.data, Counter())
            )
            no_answer = unanswered > 0 or has_unanswerable(filter(is_tokenised, records), tokenizer)
            return replace(self.config, no_answer=no_answer)

        return self.with_decided(records, None, decide) if self.config.no_answer is None else self

    def dataset(self, records: Records, tokenizer: Tokenizer, mode: Mode) -> Dataset:
        assert isinstance(records, Table)
        template = Template(tokenizer, pair=True)
        questions: list[tuple[Question, list[Window]]] = []

        def write(entry: Entry, table: Table, tokenizer: Tokenizer, mode: Mode, notes: Counter[str]) -> None:
            def examples() -> Iterator[Example]:
                entry.facts["questions"] = 0
                for records in self._by_question(table, tokenizer, notes, labelled=mode != "predict"):
                    windows = [list(self._windows(each, template, tokenizer, notes)) for each in records]
                    yield from (example for each in windows for example, _ in each)
                    question, whole = _whole_question(records, [[x for _, x in each] for each in windows])
                    entry.facts["questions"] += 1
                    notes["without an answer"] += mode != "predict" and not question.answers
                    questions.extend([(question, whole)] if mode != "train" else ())

            write_sequences(entry, examples())

        entry, notes = self.tokenised(records, tokenizer, mode, write, cacheable=mode == "train")
        examples = Sequences(entry, length=self.data.length)
        summary = f"{entry.facts['questions']:,} questions in {len(examples):,} windows"
        references = [[answer.text for answer in question.answers] for question, _ in questions]
        return Dataset(examples, examples.fingerprint, summary, questions, references, notes=notes)

    def blank_row(self) -> Batch:
        return blank_row(self.data.length, labels=self.data.length)

    def shown_labels(self, row: Batch, tokenizer: Tokenizer) -> Mapping[int, str]:
        words = {_STARTS: "start", _ENDS: "end", _STARTS | _ENDS: "start and end"}
        labels = row.labels_by_index().items()
        return {index: words[bits] if index else "no answer here" for index, bits in labels if bits}

    def _question(self, row: Row, *, notes: Counter[str], labelled: bool) -> Question:
        return read_question(
            row, self.data, notes, labelled=labelled, may_be_blank=bool(self.config.no_answer)
        )

    def _by_question(
        self, table: Table, tokenizer: Tokenizer, notes: Counter[str], *, labelled: bool
    ) -> Iterator[list[Tokenised]]:
        """A question may have several TFRecords, and a window that misses its answer is not to be scored."""

        @functools.lru_cache(1)  # The questions about a context come together.
        def encode(context: str) -> tuple[list[int], Any]:
            ids, spans = tokenizer.encode_with_offsets(context)
            offsets = [_trimmed(context, *each) for each in spans]
            return ids, np.array(offsets, np.int32).reshape(-1, 2)

        def read(row: Row) -> Tokenised:
            if is_tokenised(row):
                return from_features(row, tokenizer, number=row.number, labelled=labelled)
            question = self._question(row, notes=notes, labelled=labelled)
            return Tokenised(question, tokenizer.encode([question.text])[0], *encode(question.context))

        together: list[Tokenised] = []
        previous = None
        for row, tokenised in usable(table, read, self.data, notes):
            if previous and not (
                labelled and is_next_window(row, previous)
            ):  # `predict` gives a row for each.
                yield together
                together = []
            together.append(tokenised)
            previous = row
        if together:
            yield together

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


def _whole_question(
    records: Sequence[Tokenised], windows: Sequence[list[Window]]
) -> tuple[Question, list[Window]]:
    question = records[0].question
    whole = list(windows[0])
    for record, later in zip(records[1:], windows[1:], strict=True):
        whole += [Window(first, offsets + len(question.context)) for first, offsets in later]
        question = joined(question, record.question)
    return question, whole


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """Some tokenizers count the space before a word as part of it."""
    if end > start + 1 and text[start].isspace():
        return start + 1, end
    return start, end
