"""Preferences: from a prompt with a chosen and a rejected answer to their tokens."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from meshloom.data.config import DataConfig
from meshloom.data.table import Table
from meshloom.errors import require
from meshloom.models.config import Head
from meshloom.models.registry import FAMILIES
from meshloom.readers.conversations import columns_read, preference_columns, read_preference
from meshloom.readers.rows import Column, Row
from meshloom.storage.cache import Entry
from meshloom.tasks.chat.task import is_empty_answer
from meshloom.tasks.chat.templating import TemplatedFeatures, encode, message_texts
from meshloom.tasks.dpo.objective import DpoConfig, DpoObjective
from meshloom.tasks.dpo.pairs import PairBatch, Pairs, blank_pair_row, pair_example
from meshloom.tasks.features import Dataset, Mode, Records
from meshloom.tasks.lm.causal import CausalConfig
from meshloom.tasks.shared.preview import SpanLabel
from meshloom.tasks.shared.sequences import Example, write_sequences
from meshloom.tasks.task import Scores, Task
from meshloom.tokenization.chat.template import ChatTemplate
from meshloom.tokenization.tokenizer import Tokenizer


class _Pair(NamedTuple):
    prompt: list[int]
    chosen: list[int]
    rejected: list[int]


class DpoFeatures(TemplatedFeatures[DpoConfig]):
    @staticmethod
    def usual_columns(data: DataConfig) -> Sequence[Column]:
        return preference_columns(data)

    def columns(self, row: Row) -> Sequence[Column]:
        return columns_read(row, self.data, preference=True)

    def texts(self, table: Table) -> Iterator[str]:
        for row in table:
            preference = read_preference(row, self.data)
            yield from message_texts(preference.chosen)
            yield from message_texts(preference.rejected)

    def resolve(self, records: Records, tokenizer: Tokenizer, head: Head | None) -> Self:
        resolved = super().resolve(records, tokenizer, head)
        plain_text = not self.sources if self.config.plain_text == "auto" else self.config.plain_text
        return resolved.with_config(replace(resolved.config, plain_text=plain_text))

    def dataset(self, records: Records, tokenizer: Tokenizer, mode: Mode) -> Dataset:
        assert isinstance(records, Table)
        require(mode != "predict", "dpo predicts nothing. Leave --recipe out, to get answers to the prompts.")
        tokenise: Callable[[Row, Counter[str]], _Pair]
        if self.config.plain_text:
            tokenise = functools.partial(self._as_texts, tokenizer, CausalConfig().start_ids(tokenizer))
        else:
            tokenise = functools.partial(self._as_conversations, self.template(tokenizer))

        def write(entry: Entry, table: Table, tokenizer: Tokenizer, mode: Mode, notes: Counter[str]) -> None:
            write_sequences(
                entry, filter(None, (self._example(tokenise(row, notes), notes) for row in table))
            )

        entry, notes = self.tokenised(records, tokenizer, mode, write, key=self.sources)
        pairs = Pairs(entry, length=self.data.length)
        return Dataset(pairs, pairs.fingerprint, f"{len(pairs):,} pairs", notes=notes)

    def blank_row(self) -> PairBatch:
        return blank_pair_row(2 * self.data.length)

    def shown_labels(self, row: PairBatch, tokenizer: Tokenizer) -> Mapping[int, str]:
        prompt, chosen, rejected = row.answers()
        labels = [SpanLabel("chosen")] * len(chosen) + [SpanLabel("rejected")] * len(rejected)
        return dict(enumerate(labels, start=len(prompt)))

    def _as_texts(self, tokenizer: Tokenizer, start: list[int], row: Row, notes: Counter[str]) -> _Pair:
        """As `lm` joins a prompt and its completion."""
        preference = read_preference(row, self.data)
        if preference.texts is None or self.prepared(preference.chosen).messages[0]["role"] == "system":
            raise row.error(
                "this has messages or a system prompt, which need a chat template. For a model without one, "
                "add --set task.chat_template=chatml. For one with, leave task.plain_text out."
            )
        prompt, *answers = preference.texts
        notes["with an empty answer"] += not all(answer.strip() for answer in answers)
        end = [tokenizer.special("eos")]
        chosen, rejected = tokenizer.continuation.encode(answers)
        return _Pair((start + tokenizer.encode([prompt])[0]) or end, chosen + end, rejected + end)

    def _as_conversations(self, template: ChatTemplate, row: Row, notes: Counter[str]) -> _Pair:
        """As in TRL, an answer is all that follows the assistant's header."""
        preference = read_preference(row, self.data)
        both = [self.prepared(preference.chosen), self.prepared(preference.rejected)]
        first_answer = both[0].prompt_length
        notes["with an empty answer"] += any(is_empty_answer(each.messages[first_answer]) for each in both)
        chosen = encode(template, both[0], row.location, notes)
        rejected = encode(template, both[1], row.location, Counter())
        # A template may write the prompt by what follows it, and a token may span both.
        start = min(chosen.turns[first_answer].start, rejected.turns[first_answer].start)
        shared = next((n for n in range(start) if chosen.ids[n] != rejected.ids[n]), start)
        if not shared:
            raise row.error("the template gives the two answers no prompt in common. Add a user's turn.")
        return _Pair(chosen.ids[:shared], chosen.ids[shared:], rejected.ids[shared:])

    def _example(self, pair: _Pair, notes: Counter[str]) -> Example | None:
        """Long answers lose their ends."""
        capacity = max(self.data.length - len(pair.prompt), 0)
        chosen = pair.chosen[:capacity]
        rejected = pair.rejected[:capacity]
        if chosen == rejected:
            reason = "" if pair.chosen == pair.rejected else " within --length"
            notes[f"left out, as their answers are the same{reason}"] += 1
            return None
        notes["cut at --length"] += (chosen, rejected) != (pair.chosen, pair.rejected)
        return pair_example(pair.prompt, chosen, rejected)


class DpoScores(Scores[DpoConfig]):
    @property
    def names(self) -> Sequence[str]:
        return ("loss", "reward_accuracy", "reward_margin")


DPO = Task(
    name="dpo",
    head="lm",
    config=DpoConfig,
    features=DpoFeatures,
    objective=DpoObjective,
    scores=DpoScores,
    default_model=FAMILIES["llama"].sizes["135m"],
    default_length=8192,
    predicts_as="chat",
    attention_features=frozenset({"shared_prefix"}),
    has_reference=True,
)
