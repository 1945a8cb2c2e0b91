"""Fitting passages, a question and its answer into a budget of tokens."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshloom.data.batches import Examples
from meshloom.data.hashing import Ints
from meshloom.data.order import Selection
from meshloom.data.packing import Packing
from meshloom.errors import require
from meshloom.nn.inputs import Rows
from meshloom.nn.module import module
from meshloom.retrieve.index import Index
from meshloom.tasks.rag.config import RagConfig
from meshloom.tasks.rag.questions import Question
from meshloom.tasks.rag.sampling import Candidates, draw
from meshloom.tasks.shared.batches import Batch
from meshloom.tasks.shared.sequences import Example, Sequences
from meshloom.tokenization.tokenizer import Tokenizer


@module
class RagBatch(Batch):
    is_trimmed: Rows = None
    """For each example of a row, whether some of its passages did not fit."""


class RagPrompt(NamedTuple):
    ids: list[int]
    passages: int
    """How many are in it, in whole or in part."""
    is_trimmed: bool


class PromptBuilder:
    """The question has first claim on the length, then the answer, and then the passages, the best first."""

    def __init__(self, config: RagConfig, tokenizer: Tokenizer, index: Index | None, *, length: int) -> None:
        self.length = length
        self._config = config
        self._tokenizer = config.for_later_parts(tokenizer)
        self._index = index
        self._start = config.start_ids(tokenizer)
        self._for_answer = config.answer_room or length // 4
        require(
            self._for_answer < length,
            f"task.answer_room is {self._for_answer}, of {length} tokens. Lower it.",
        )
        [self._context_marker] = tokenizer.encode([config.context_marker or ""])
        [self._newline] = self._tokenizer.encode(["\n"])
        self._passage = functools.lru_cache(1 << 14)(self._encode_passage)

    def questions(self, questions: Sequence[Question]) -> list[list[int]]:
        """Each with any start token, which `prompt` moves to before the passages."""
        before = self._config.question_marker or ""
        after = self._config.answer_marker or ""
        encoded = self._tokenizer.encode([f"{before} {each.text}\n{after}".lstrip(" ") for each in questions])
        encoded = [self._start + ids for ids in encoded]
        for question, ids in zip(questions, encoded, strict=True):
            require(
                len(ids) + 2 <= self.length,
                f"{question.location}: this question has {len(ids):,} tokens with its markers, which leaves "
                f"no room for an answer in {self.length:,}. Shorten it, or raise --length.",
            )
        return encoded

    def answers(self, texts: Sequence[str]) -> list[list[int]]:
        """With their end token."""
        space = " " if self._config.answer_marker else ""
        end = self._tokenizer.special("eos")
        return [[*ids, end] for ids in self._tokenizer.encode([space + text for text in texts])]

    def prompt(self, question: list[int], passages: Sequence[int], *, answer_length: int = 0) -> RagPrompt:
        reserved = len(self._context_marker) + len(question) + max(answer_length, self._for_answer)
        capacity = self.length - reserved
        context: list[int] = []
        used = 0
        whole = 0
        for number in passages:
            ids = self._passage(number)
            kept = ids[: max(capacity - len(context) - len(self._newline), 0)]
            if kept:
                context += [*kept, *self._newline]
                used += 1
            whole += kept == ids
        if context:
            context = [*self._context_marker, *context]
        ids = [*self._start, *context, *question[len(self._start) :]]
        return RagPrompt(ids, used, is_trimmed=whole < len(passages))

    def _encode_passage(self, number: int) -> list[int]:
        assert self._index is not None
        space = " " if self._context_marker else ""
        text = " ".join(self._index[number].titled.split())
        return self._tokenizer.encode([space + text])[0][: self.length]


class Answers(Examples):
    """An example for each answer. Its passages may differ from one epoch to the next, and so its size."""

    def __init__(
        self,
        questions: Sequence[list[int]],
        answers: Sequence[tuple[int, list[int]]],
        candidates: Candidates | None,
        builder: PromptBuilder,
        *,
        k: int,
        temperature: float,
    ) -> None:
        """Each answer comes with its question's number."""
        self._questions = questions
        self._candidates = candidates
        self._builder = builder
        self._question_numbers = np.array([number for number, _ in answers], np.int64)
        self._answers = [np.array(ids, np.int32) for _, ids in answers]
        self._draw = functools.partial(draw, k=k, temperature=temperature)
        longest = max((len(questions[number]) + len(ids) for number, ids in answers), default=1)
        width = builder.length if candidates else min(longest + -longest % 8, builder.length)
        labels = max(map(len, self._answers), default=1) if candidates else width
        self.capacity = np.array([width, labels, width])

    def __len__(self) -> int:
        return len(self._answers)

    def sizes(self, selection: Selection) -> Ints:
        sizes = [(len(example.ids), len(example.labels), 1) for example, _ in self._examples(selection)]
        return np.array(sizes, np.int64).reshape(-1, 3)

    def collate(self, selection: Selection, packing: Packing, rows: int) -> RagBatch:
        examples = self._examples(selection)
        numbers = np.arange(len(selection))
        sequences = Sequences.of((example for example, _ in examples), length=self._builder.length)
        batch = sequences.collate_some(numbers, selection, packing, rows, self.capacity)
        is_trimmed = np.array([is_trimmed for _, is_trimmed in examples], bool)
        per_example = packing.slots(2, (rows, self.capacity[2]), numbers, 0)
        return RagBatch(**vars(batch), is_trimmed=per_example.fill(is_trimmed))

    def passages(self, selection: Selection) -> Ints:
        if self._candidates is None:
            return np.zeros((len(selection), 0), np.int64)
        hits = self._candidates(self._question_numbers[selection.index])
        return self._draw(hits, selection.bits("passages"))

    def _examples(self, selection: Selection) -> list[tuple[Example, bool]]:
        examples = []
        for index, passages in zip(selection.index, self.passages(selection).tolist(), strict=True):
            question = self._questions[self._question_numbers[index]]
            answer = self._answers[index].tolist()
            prompt = self._builder.prompt(question, passages, answer_length=len(answer))
            ids = [*prompt.ids, *answer]
            label_positions = range(len(prompt.ids) - 1, len(ids) - 1)
            examples.append((Example(ids, [], label_positions, answer), prompt.is_trimmed))
        return examples
