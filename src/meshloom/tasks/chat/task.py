"""A chat model: the loss on the next token, in the assistant's turns of conversations."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from meshloom.data.config import DataConfig
from meshloom.data.table import Table
from meshloom.models.registry import FAMILIES
from meshloom.readers.conversations import Conversation, columns_read, conversation_columns, read_conversation
from meshloom.readers.rows import Column, Row
from meshloom.storage.cache import Entry
from meshloom.tasks.chat.templating import TemplateConfig, TemplatedFeatures, encode, message_texts
from meshloom.tasks.features import Dataset, Mode, Records
from meshloom.tasks.lm.causal import NextTokenObjective, NextTokenScores, predicted_tokens, require_space
from meshloom.tasks.shared.batches import Batch, blank_row
from meshloom.tasks.shared.sequences import Example, Sequences, write_sequences
from meshloom.tasks.task import Generation, Prediction, Prompt, Task
from meshloom.tokenization.chat.template import ChatTemplate, Encoded
from meshloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ChatConfig(TemplateConfig):
    loss_on: Literal["assistant", "last", "all"] = "assistant"
    """The assistant's turns, only the last of them, or every token."""


class ChatFeatures(TemplatedFeatures[ChatConfig]):
    @staticmethod
    def usual_columns(data: DataConfig) -> Sequence[Column]:
        return conversation_columns(data)

    def columns(self, row: Row) -> Sequence[Column]:
        return columns_read(row, self.data, preference=False)

    def texts(self, table: Table) -> Iterator[str]:
        return (text for row in table for text in message_texts(self.conversation(row, answered=True)))

    def conversation(self, row: Row, *, answered: bool) -> Conversation:
        return self.prepared(read_conversation(row, self.data, answered=answered))

    def dataset(self, records: Records, tokenizer: Tokenizer, mode: Mode) -> Dataset:
        assert isinstance(records, Table)
        template = self.template(tokenizer)
        if mode == "predict":
            return self._prompts(records, template)
        prompts: list[list[int]] = []
        answers: list[str] = []

        def write(entry: Entry, table: Table, tokenizer: Tokenizer, mode: Mode, notes: Counter[str]) -> None:
            def examples() -> Iterator[Example]:
                for row in table:
                    conversation = self.conversation(row, answered=True)
                    encoded = encode(template, conversation, row.location, notes)
                    if example := self._example(conversation, encoded, notes):
                        yield example
                        if mode == "eval" and encoded.turns:  # For a user's metric, on the last answer.
                            last = max(encoded.turns)
                            prompts.append(encoded.ids[: encoded.turns[last].start][1 - self.data.length :])
                            answers.append(conversation.messages[last].get("content") or "")

            write_sequences(entry, examples())

        entry, notes = self.tokenised(
            records, tokenizer, mode, write, cacheable=mode == "train", key=self.sources
        )
        examples = Sequences(entry, length=self.data.length)
        summary = f"{len(examples):,} conversations"
        return Dataset(examples, examples.fingerprint, summary, (), answers, prompts, notes=notes)

    def blank_row(self) -> Batch:
        return blank_row(self.data.length, labels=self.data.length)

    def shown_labels(self, row: Batch, tokenizer: Tokenizer) -> Mapping[int, str]:
        return predicted_tokens(row)

    def prompt(self, row: Row, template: ChatTemplate, notes: Counter[str]) -> list[int]:
        ids = encode(
            template, self.conversation(row, answered=False), row.location, notes, as_prompt=True
        ).ids
        require_space([ids], [row.location], self.model.max_length)
        return ids

    def _prompts(self, table: Table, template: ChatTemplate) -> Dataset:
        notes = Counter[str]()
        prompts = [self.prompt(row, template, notes) for row in table]
        examples = Sequences.of((Example(ids, [], [], []) for ids in prompts), length=self.model.max_length)
        return Dataset(
            examples, examples.fingerprint, f"{len(prompts):,} prompts", prompts=prompts, notes=notes
        )

    def _example(self, conversation: Conversation, encoded: Encoded, notes: Counter[str]) -> Example | None:
        """A long conversation loses its end. A turn that is cut then has no end token, and teaches none."""
        ids = encoded.ids[: self.data.length]
        wanted = self._with_loss(conversation, encoded, notes)
        targets = [position for position in wanted if 0 < position < len(ids)]
        if not targets:
            reason = ", as no answer starts within --length" if wanted else " with no answer"
            notes[f"left out{reason}"] += 1
            return None
        notes["cut at --length"] += len(ids) < len(encoded.ids)
        return Example(
            ids, [], [position - 1 for position in targets], [ids[position] for position in targets]
        )

    def _with_loss(self, conversation: Conversation, encoded: Encoded, notes: Counter[str]) -> Sequence[int]:
        """The positions of the tokens that are to be learnt."""
        if self.config.loss_on == "all":
            return range(len(encoded.ids))
        messages = conversation.messages
        indices = [
            i for i in encoded.turns if i >= conversation.prompt_length and messages[i].get("weight", 1)
        ]
        if self.config.loss_on == "last":
            indices = indices[-1:]
        answered = [index for index in indices if not is_empty_answer(messages[index])]
        notes["with an empty answer, which carries no loss"] += 0 < len(answered) < len(indices)
        return [position for index in answered for position in encoded.turns[index]]


class ChatScores(NextTokenScores):
    def predictions(self, dataset: Dataset, outputs: Sequence[Sequence[int]]) -> list[Prediction]:
        return [{"prediction": self.tokenizer.decode(ids)} for ids in outputs]


class ChatGeneration(Generation[ChatFeatures]):
    default_new_tokens = 512

    @property
    def stop_ids(self) -> tuple[int, ...]:
        return self.tokenizer.stop_ids

    def prompts(self, texts: Sequence[Any], locations: Sequence[str]) -> list[Prompt]:
        """Each is a list of messages, or the text of one user's turn."""
        features = replace(self.features, data=replace(self.features.data, text_field=None, label_field=None))
        template = features.template(self.tokenizer)
        notes = Counter[str]()
        prompts = []
        for text, location in zip(texts, locations, strict=True):
            messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
            row = Row(location, {"messages": messages}, ())
            if features.conversation(row, answered=True).messages[-1]["role"] == "assistant":
                raise row.error(
                    "it ends with the assistant's turn, and only a user's or a tool's is answered. Remove it."
                )
            prompts.append(Prompt(features.prompt(row, template, notes)))
        for note, count in notes.items():
            log.warning("Prompts %s: %s.", note, count)
        return prompts


CHAT = Task(
    name="chat",
    head="lm",
    config=ChatConfig,
    features=ChatFeatures,
    objective=NextTokenObjective,
    scores=ChatScores,
    generation=ChatGeneration,
    default_model=FAMILIES["llama"].sizes["135m"],
    default_length=8192,
)


def is_empty_answer(message: Mapping[str, Any]) -> bool:
    return not (
        (message.get("content") or "").strip()
        or message.get("tool_calls")
        or message.get("reasoning_content")
    )
