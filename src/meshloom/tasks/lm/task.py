"""A language model, on running text or on prompts with their completions."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Self

from meshloom.data.config import DataConfig
from meshloom.data.corpus import Corpus
from meshloom.data.grouping import grouped
from meshloom.data.store.reader import is_store
from meshloom.data.table import Table
from meshloom.errors import InputError, require
from meshloom.models.config import Head
from meshloom.models.registry import FAMILIES
from meshloom.notices import held_notices
from meshloom.readers.conversations import completion_column
from meshloom.readers.rows import Column, Row
from meshloom.readers.tables import TableFile
from meshloom.settings import FREE
from meshloom.storage.cache import Entry
from meshloom.storage.files import expand
from meshloom.storage.paths import locate
from meshloom.tasks.features import Dataset, Features, Mode, Records
from meshloom.tasks.lm.causal import (
    CausalConfig,
    NextTokenObjective,
    NextTokenScores,
    predicted_tokens,
    require_space,
    require_text,
)
from meshloom.tasks.lm.windows import Windows
from meshloom.tasks.shared.batches import Batch, blank_row, blank_tokens
from meshloom.tasks.shared.faults import usable
from meshloom.tasks.shared.labels import target_text
from meshloom.tasks.shared.sequences import Example, Sequences, write_sequences
from meshloom.tasks.shared.templates import fill_template, template_columns
from meshloom.tasks.task import Generation, Prediction, Prompt, Task
from meshloom.tokenization.tokenizer import Tokenizer

_PROMPTS = ("prompt", "input", "question", "instruction", "source", "text")


@dataclass(frozen=True, kw_only=True)
class LmConfig(CausalConfig):
    stride: Annotated[int | None, FREE] = None
    """Of the windows that are evaluated. Those that are trained on never overlap."""
    template: str | None = None
    """Makes the prompt of a table's columns. If that leaves no completion, it makes the whole text."""
    target_template: str | None = None
    """Makes the completion."""

    def __post_init__(self) -> None:
        require(
            self.stride is None or self.stride > 0, f"task.stride is {self.stride}. It must be 1 or more."
        )


class LmFeatures(Features[LmConfig]):
    @staticmethod
    def usual_columns(data: DataConfig) -> Sequence[Column]:
        return _columns(data)

    def columns(self, row: Row) -> Sequence[Column]:
        prompt, completion = _columns(self.data)
        config = self.config
        return [
            *(template_columns(config.template) or [prompt]),
            *(template_columns(config.target_template) or [completion]),
        ]

    def read(self, data: DataConfig, mode: Mode) -> Records:
        has_template = self.config.template or self.config.target_template
        if mode == "predict" or has_template or (data.paths and _holds_completions(data.paths[0], data)):
            return self.table(data, mode)
        return Corpus(data.paths, data, cache=self.cache)

    def texts(self, table: Table) -> Iterator[str]:
        return (text for _, pair in usable(table, self._pair, self.data, Counter()) for text in pair)

    def resolve(self, records: Records, tokenizer: Tokenizer, head: Head | None) -> Self:
        return self.with_config(self.config.resolved(tokenizer))

    def dataset(self, records: Records, tokenizer: Tokenizer, mode: Mode) -> Dataset:
        if isinstance(records, Corpus):
            return self._running_text(records, tokenizer, mode)
        assert isinstance(records, Table)
        return self._completions(records, tokenizer, mode)

    def blank_row(self) -> Batch:
        length = self.data.length
        return replace(
            blank_row(length, labels=length), tokens=blank_tokens(length), indices=None, label_numbers=None
        )

    def shown_labels(self, row: Batch, tokenizer: Tokenizer) -> Mapping[int, str]:
        return predicted_tokens(row)

    def encode_prompts(self, texts: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
        """Without a start token, an empty one is the end token, after which a document starts."""
        start = self.config.start_ids(tokenizer)
        return [(start + ids) or [tokenizer.special("eos")] for ids in tokenizer.encode(texts)]

    def to_score(self, prompts: Sequence[str], completions: Sequence[str], tokenizer: Tokenizer) -> Sequences:
        """Whole, and without an end token."""
        encoded = self.config.for_later_parts(tokenizer).encode(completions)
        examples = []
        for number, (prompt, ids) in enumerate(
            zip(self.encode_prompts(prompts, tokenizer), encoded, strict=True)
        ):
            length = len(prompt) + len(ids)
            require(
                length <= self.model.max_length,
                f"Prompt {number + 1:,} and its completion have {length:,} tokens, and the model has "
                f"{self.model.max_length:,} positions. Shorten them.",
            )
            examples.append(Example(prompt + ids, [], range(len(prompt) - 1, length - 1), ids))
        return Sequences.of(examples, length=self.model.max_length)

    def _running_text(self, corpus: Corpus, tokenizer: Tokenizer, mode: Mode) -> Dataset:
        store = corpus.store(tokenizer)
        require(
            store.kind == "verbatim",
            f"{store.folders[0]} holds TFRecords, or text without its line breaks. A language model needs "
            "text that was prepared with data.verbatim=true.",
        )
        length = self.data.length
        stride = length if mode == "train" else self.config.stride or length
        require(
            stride <= length, f"task.stride is {stride}, so windows of {length} would leave gaps. Lower it."
        )
        separator = [tokenizer.special("eos"), *self.config.start_ids(tokenizer)]
        windows = Windows(store, length=length, stride=stride, separator=separator, cache=self.cache)
        summary = f"{len(windows):,} windows of {windows.tokens:,} tokens in {store.documents:,} documents"
        notes = Counter({"skipped as empty": windows.empty_documents})
        return Dataset(windows, store.fingerprint, summary, notes=notes)

    def _pair(self, row: Row, *, labelled: bool = True) -> tuple[str, str]:
        prompt_column, completion_column = _columns(self.data)
        config = self.config
        prompt = (
            fill_template(config.template, row, "template") if config.template else row.text(prompt_column)
        )
        if not labelled:
            return prompt, ""
        if config.target_template:
            return prompt, fill_template(config.target_template, row, "target_template")
        if config.template and not self.data.label_field:
            used = {row.find(column) for column in template_columns(config.template)}
            if used.issuperset(row.matching(completion_column)):
                return "", prompt
        return prompt, target_text(row, completion_column)

    def _completions(self, table: Table, tokenizer: Tokenizer, mode: Mode) -> Dataset:
        kept: list[tuple[list[int], str]] = []

        def write(entry: Entry, table: Table, tokenizer: Tokenizer, mode: Mode, notes: Counter[str]) -> None:
            def examples() -> Iterator[Example]:
                pairs = usable(
                    table, functools.partial(self._pair, labelled=mode != "predict"), self.data, notes
                )
                for group in grouped(pairs, 1 << 20, size=lambda each: 100 + sum(map(len, each[1]))):
                    for example, prompt, reference in self._examples(group, tokenizer, mode, notes):
                        kept.extend([(prompt, reference)] if mode != "train" else ())
                        yield example

            write_sequences(entry, examples())

        entry, notes = self.tokenised(table, tokenizer, mode, write, cacheable=mode == "train")
        examples = Sequences(entry, length=self.data.length)
        summary = f"{len(examples):,} prompts{' with their completions' * (mode != 'predict')}"
        prompts = [prompt for prompt, _ in kept]
        references = [reference for _, reference in kept]
        return Dataset(examples, examples.fingerprint, summary, (), references, prompts, notes=notes)

    def _examples(
        self,
        pairs: Sequence[tuple[Row, tuple[str, str]]],
        tokenizer: Tokenizer,
        mode: Mode,
        notes: Counter[str],
    ) -> Iterator[tuple[Example, list[int], str]]:
        """Each with its prompt and its completion."""
        labelled = mode != "predict"
        prompts = self.encode_prompts([prompt for _, (prompt, _) in pairs], tokenizer)
        references = [completion for _, (_, completion) in pairs]
        if not labelled:
            require_space(prompts, [row.location for row, _ in pairs], self.model.max_length)
        end = tokenizer.special("eos")
        length = self.data.length
        start = self.config.start_ids(tokenizer)

        def shortened(prompt: list[int], limit: int) -> list[int]:
            return prompt if len(prompt) <= limit else start + prompt[len(start) - limit :]

        def example(prompt: list[int], completion: list[int]) -> Example:
            """A prompt loses its start, but keeps half the length. Then the completion loses its end."""
            kept = shortened(prompt, max(length - len(completion) - 1, length // 2))
            ids = [*kept, *completion, end][:length]
            notes["with the prompt truncated"] += labelled and len(kept) < len(prompt)
            notes["with the completion truncated"] += len(kept) + len(completion) >= length
            return Example(ids, [], range(len(kept) - 1, len(ids) - 1), ids[len(kept) :])

        completions = self.config.for_later_parts(tokenizer).encode(references)
        for prompt, completion, reference in zip(prompts, completions, references, strict=True):
            yield (
                example(prompt, completion),
                shortened(prompt, length - 1) if labelled else prompt,
                reference,
            )


class LmScores(NextTokenScores):
    def predictions(self, dataset: Dataset, outputs: Sequence[Sequence[int]]) -> list[Prediction]:
        tokenizer = self.config.for_later_parts(self.tokenizer)
        return [{"prediction": tokenizer.decode(ids)} for ids in outputs]


class LmGeneration(Generation[LmFeatures]):
    @property
    def stop_ids(self) -> tuple[int, ...]:
        return self.tokenizer.stop_ids

    def prompts(self, texts: Sequence[str], locations: Sequence[str]) -> list[Prompt]:
        require_text(texts, locations)
        prompts = self.features.encode_prompts(texts, self.tokenizer)
        require_space(prompts, locations, self.features.model.max_length)
        return [Prompt(ids) for ids in prompts]

    def text(self, prompt: Prompt, ids: Sequence[int]) -> str:
        return self.features.config.for_later_parts(self.tokenizer).decode(ids)


LM = Task(
    name="lm",
    head="lm",
    config=LmConfig,
    features=LmFeatures,
    objective=NextTokenObjective,
    scores=LmScores,
    generation=LmGeneration,
    default_model=FAMILIES["gpt2"].sizes["small"],
    default_length=8192,
)


def _columns(data: DataConfig) -> tuple[Column, Column]:
    return data.text_column("prompt", _PROMPTS), completion_column(data)


def _holds_completions(path: str, data: DataConfig) -> bool:
    if data.label_field is not None:
        return True
    if is_store(locate(path)):
        return False
    _, completion = _columns(data)
    with contextlib.suppress(InputError), held_notices():  # Both come when the file is read.
        return next(TableFile(expand([path])[0], data).rows()).has(completion)
    return False
