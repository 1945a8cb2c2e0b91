"""The task: a question's context in sliding windows, and the loss on where its answer starts and ends."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from meshloom.data.batches import Arrays
from meshloom.data.corpus import DataConfig
from meshloom.errors import require
from meshloom.models.heads import Head, Headed
from meshloom.nn.context import Context, pick
from meshloom.readers.rows import Row
from meshloom.readers.tables import Table
from meshloom.tasks.bert_features import is_tokenised
from meshloom.tasks.qa.questions import (
    Question,
    Tokenised,
    from_features,
    question_and_context,
    read_question,
)
from meshloom.tasks.qa.spans import Window, best_spans, squad_scores
from meshloom.tasks.sequences import Example, Sequences, read
from meshloom.tasks.task import Dataset, Prediction, Raw, Rows, Task, counts, softmax, sums
from meshloom.tokenization.template import Template
from meshloom.training.evaluation import Evaluation, Outputs
from meshloom.training.metrics import Loss, Metrics

_STARTS = 1
_ENDS = 2  # The bits of a token's target.


@dataclass(frozen=True, kw_only=True)
class QaConfig:
    overlap: int = 128
    max_question: int = 64
    max_answer: int = 30
    n_best: int = 20
    no_answer: bool | None = None
    no_answer_threshold: float = 0.0

    def __post_init__(self) -> None:
        require(self.overlap >= 0, f"task.overlap is {self.overlap}. It must be 0 or more.")
        for name in ("max_question", "max_answer", "n_best"):
            require(getattr(self, name) > 0, f"task.{name} is {getattr(self, name)}. It must be 1 or more.")


class Qa(Task[QaConfig]):
    Config = QaConfig
    kind = "qa"
    length = 384

    @classmethod
    def texts(cls, table: Table, data: DataConfig) -> list[str]:
        return list(dict.fromkeys(text for row in table.rows for text in question_and_context(row, data)))

    def settled(self, raw: Raw, head: Head | None) -> Self:
        assert isinstance(raw, Table)
        if self.config.no_answer is not None:
            return self
        some_lack_one = not all(self._question(row, 0, labelled=True).answers for row in raw.rows)
        return self.with_config(replace(self.config, no_answer=some_lack_one))

    @property
    def score_names(self) -> Sequence[str]:
        return ("f1", "exact_match", "loss", *("best_f1", "best_exact_match") * bool(self.config.no_answer))

    def dataset(self, raw: Raw, *, labelled: bool = True) -> Dataset:
        assert isinstance(raw, Table)
        records: list[tuple[Question, list[Window]]] = []
        template = Template(self.tokenizer, pair=True)
        notes = Counter[str]()

        def windows() -> Iterator[Example]:
            for tokenised in self._tokenised(raw.rows, labelled=labelled):
                cut = list(self._windows(tokenised, template, notes))
                records.append((tokenised.question, [window for _, window in cut]))
                yield from (example for example, _ in cut)

        examples = Sequences(windows(), length=self.data.length)
        summary = f"{len(records):,} questions in {len(examples):,} windows"
        references = [[answer.text for answer in question.answers] for question, _ in records]
        notes["without an answer"] = labelled * sum(not answers for answers in references)
        return Dataset(examples, examples.fingerprint, summary, records, references, notes=notes)

    def forward(self, model: Headed, rows: Rows, ctx: Context) -> tuple[Metrics, Outputs]:
        logits = read(model, rows, ctx)
        window = jnp.where(rows["numbers"] > 0, pick(rows["segments"], rows["at"]), 0)
        together = (window[:, :, None] == window[:, None, :])[:, None]
        sides = logits.swapaxes(1, 2)
        losses = jax.nn.logsumexp(jnp.where(together, sides[:, :, None], -jnp.inf), axis=-1) - sides
        is_target = jnp.stack([rows["targets"] & side > 0 for side in (_STARTS, _ENDS)], axis=1)
        return counts(rows) | {"loss": Loss(*sums(losses, is_target))}, Outputs(rows["numbers"], logits)

    def marks(self, row: Arrays) -> Mapping[int, str]:
        words = {_STARTS: "start", _ENDS: "end", _STARTS | _ENDS: "start and end"}
        return {at: words[bits] if at else "no answer here" for at, bits in enumerate(row["targets"]) if bits}

    def scores(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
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

    def input_of(self, dataset: Dataset, number: int) -> str:
        return dataset.records[number][0].text

    def _predict(self, question: Question, windows: list[Window], logits: list[np.ndarray]) -> Prediction:
        config = self.config
        spans = best_spans(windows, logits, count=config.n_best, longest=config.max_answer)
        answers: list[Prediction] = [
            {"text": question.context[start:end], "start": start, "end": end} for _, start, end in spans
        ]
        sums = [span.logit for span in spans]
        chosen = 0
        extra = {}
        if config.no_answer or not spans:
            # The window that holds the answer is the one that least favours its first token.
            silence = min(float(each[0].sum()) for each in logits)
            extra = {"no_answer_odds": silence - sums[0] if spans else 1e9}
            chosen = -1 if extra["no_answer_odds"] > config.no_answer_threshold else 0
            answers.append({"text": "", "start": 0, "end": 0})
            sums.append(silence)
        for answer, chance in zip(answers, softmax(np.array(sums)).tolist(), strict=True):
            answer["score"] = chance
        best = dict(answers[chosen])
        ranked = sorted(answers, key=lambda answer: -answer["score"])
        return {"id": question.id, "prediction": best.pop("text"), **best, **extra, "answers": ranked}

    def _question(self, row: Row, number: int, *, labelled: bool) -> Question:
        if is_tokenised(row):
            return from_features(row, self.tokenizer, number=number, labelled=labelled).question
        return read_question(
            row, self.data, number=number, labelled=labelled, may_be_blank=bool(self.config.no_answer)
        )

    def _tokenised(self, rows: Sequence[Row], *, labelled: bool) -> Iterator[Tokenised]:
        @functools.lru_cache(1)  # The questions about a context come together.
        def encode(context: str) -> tuple[list[int], Any]:
            encoded = self.tokenizer.backend.encode(context, add_special_tokens=False)
            offsets = [_trimmed(context, *each) for each in encoded.offsets]
            return encoded.ids, np.array(offsets, np.int32).reshape(-1, 2)

        for number, row in enumerate(rows):
            if is_tokenised(row):
                yield from_features(row, self.tokenizer, number=number, labelled=labelled)
            else:
                question = self._question(row, number, labelled=labelled)
                yield Tokenised(
                    question, self.tokenizer.encode([question.text])[0], *encode(question.context)
                )

    def _windows(
        self, tokenised: Tokenised, template: Template, notes: Counter[str]
    ) -> Iterator[tuple[Example, Window]]:
        question, asked, context, offsets = tokenised
        most = min(self.config.max_question, self.data.length // 2 - template.overhead + 1)
        notes[f"with the question truncated to {most} tokens"] += len(asked) > most
        room = self.data.length - template.overhead - len(asked[:most])
        overlap = min(self.config.overlap, room // 2)
        answer = np.zeros(0, int)
        if question.answers:
            text, start = question.answers[0]
            answer = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < start + len(text)))
        held = False
        for first in range(0, max(len(context) - overlap, 1), room - overlap):
            tokens, types, (_, start) = template(asked[:most], context[first : first + room])
            tokens, targets = tokens or [self.tokenizer.special("eos")], [0] * max(len(tokens), 1)
            inside = answer.size > 0 and first <= answer[0] and answer[-1] < first + room
            ends = (start - first + answer[[0, -1]]).tolist() if inside else [0, 0]
            targets[ends[0]] |= _STARTS
            targets[ends[1]] |= _ENDS
            held |= inside
            yield (
                Example(tokens, types, range(len(tokens)), targets),
                Window(start, offsets[first : first + room]),
            )
        notes["with an answer that no window holds whole"] += bool(question.answers) and not held


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """Some tokenizers count the space before a word as part of it."""
    return (start + 1 if end > start + 1 and text[start].isspace() else start), end
