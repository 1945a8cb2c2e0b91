"""Fitting passages, a question and its answer into a budget of tokens."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from meshloom.data.batches import Arrays
from meshloom.data.hashing import Ints
from meshloom.data.order import Picks
from meshloom.data.packing import Packing
from meshloom.errors import require
from meshloom.retrieve.index import Index
from meshloom.tasks.rag.config import RagConfig
from meshloom.tasks.rag.drawing import Candidates, draw
from meshloom.tasks.rag.questions import Question
from meshloom.tasks.sequences import Example, Sequences
from meshloom.tokenization.tokenizer import Tokenizer


class Prompt(NamedTuple):
    tokens: list[int]
    passages: int
    """How many are in it, in whole or in part."""
    trimmed: bool


class Budget:
    """The question comes first, then the answer, and the passages get what is left, the best one first."""

    def __init__(self, config: RagConfig, tokenizer: Tokenizer, index: Index | None, *, length: int) -> None:
        self.length = length
        self._config = config
        self._tokenizer = tokenizer
        self._index = index
        self._room = config.answer_room or length // 4
        require(self._room < length, f"task.answer_room is {self._room}, of {length} tokens. Lower it.")
        self._marker, self._break = tokenizer.encode([config.context_marker or "", "\n"])
        self._passage = functools.lru_cache(1 << 14)(self._encode_passage)

    def questions(self, questions: Sequence[Question]) -> list[list[int]]:
        before = self._config.question_marker
        after = self._config.answer_marker or ""
        encoded = self._tokenizer.encode([f"{before or ''} {q.text}\n{after}".lstrip(" ") for q in questions])
        for question, ids in zip(questions, encoded, strict=True):
            require(
                len(ids) + 2 <= self.length,
                f"{question.place}: this question has {len(ids):,} tokens with its markers, which leaves no "
                f"room for an answer in {self.length:,}. Shorten it, or raise --length.",
            )
        return encoded

    def answers(self, texts: Sequence[str]) -> list[list[int]]:
        """With their end token."""
        space = " " * bool(self._config.answer_marker)
        end = self._tokenizer.special("eos")
        return [[*ids, end] for ids in self._tokenizer.encode([space + text for text in texts])]

    def prompt(self, asked: list[int], passages: Sequence[int], *, answer: int = 0) -> Prompt:
        """`answer` is that one's length, if it is known."""
        left = self.length - len(asked) - max(answer, self._room) - len(self._marker)
        context = list[int]()
        used = 0
        whole = 0
        for number in passages:
            tokens = self._passage(number)
            if kept := tokens[: max(left - len(context) - len(self._break), 0)]:
                context = [*context, *kept, *self._break]
                used = used + 1
            whole += kept == tokens
        return Prompt([*self._marker * bool(used), *context, *asked], used, trimmed=whole < len(passages))

    def _encode_passage(self, number: int) -> list[int]:
        assert self._index is not None
        text = " ".join(self._index[number].titled.split())
        return self._tokenizer.encode([" " * bool(self._marker) + text])[0][: self.length]


class Answers:
    """An example for each answer. Its passages may differ from one epoch to the next, and so its size."""

    def __init__(
        self,
        asked: Sequence[list[int]],
        answers: Sequence[tuple[int, list[int]]],
        candidates: Candidates | None,
        budget: Budget,
        *,
        k: int,
        temperature: float,
    ) -> None:
        """Each answer comes with its question's number."""
        self._asked = asked
        self._candidates = candidates
        self._budget = budget
        self._questions = np.array([number for number, _ in answers], np.int64)
        self._answers = [np.array(tokens, np.int32) for _, tokens in answers]
        self._draw = functools.partial(draw, k=k, temperature=temperature)
        longest = max((len(asked[number]) + len(tokens) for number, tokens in answers), default=1)
        width = budget.length if candidates else min(longest + -longest % 8, budget.length)
        places = max(map(len, self._answers), default=1) if candidates else width
        self.room = np.array([width, places, width])

    def __len__(self) -> int:
        return len(self._answers)

    def sizes(self, picks: Picks) -> Ints:
        sizes = [(len(example.tokens), len(example.at), 1) for example, _ in self._examples(picks)]
        return np.array(sizes, np.int64).reshape(-1, 3)

    def lay_out(self, picks: Picks, packing: Packing, rows: int) -> Arrays:
        made = self._examples(picks)
        each = np.arange(len(picks))
        held = Sequences((example for example, _ in made), length=self._budget.length)
        trimmed = np.array([is_trimmed for _, is_trimmed in made], bool)
        flags = packing.spread(2, (rows, self.room[2]), each, 0, trimmed=trimmed)
        return held.rows_of(each, picks, packing, rows, self.room) | flags

    def passages(self, picks: Picks) -> Ints:
        if self._candidates is None:
            return np.zeros((len(picks), 0), np.int64)
        return self._draw(self._candidates(self._questions[picks.index]), picks.bits("passages"))

    def _examples(self, picks: Picks) -> list[tuple[Example, bool]]:
        made = []
        for index, passages in zip(picks.index, self.passages(picks).tolist(), strict=True):
            answer = self._answers[index].tolist()
            prompt = self._budget.prompt(self._asked[self._questions[index]], passages, answer=len(answer))
            tokens = [*prompt.tokens, *answer]
            at = range(len(prompt.tokens) - 1, len(tokens) - 1)
            made.append((Example(tokens, [], at, answer), prompt.trimmed))
        return made
