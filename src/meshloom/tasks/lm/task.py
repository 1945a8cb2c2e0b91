"""The task: which of the two kinds of data some files hold, and the loss on either."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from meshloom.data.batches import Arrays
from meshloom.data.corpus import Corpus, DataConfig
from meshloom.data.store import is_store
from meshloom.errors import InputError, require
from meshloom.readers.rows import Column
from meshloom.readers.tables import Table, TableFile
from meshloom.storage.files import expand
from meshloom.storage.paths import locate
from meshloom.tasks.lm.causal import Causal, require_text
from meshloom.tasks.lm.windows import Windows
from meshloom.tasks.sequences import Example, Sequences
from meshloom.tasks.task import Dataset, Prediction, Raw

_PROMPTS = ("prompt", "input", "question", "instruction", "source", "text")
_COMPLETIONS = ("completion", "output", "target", "response", "answer")


@dataclass(frozen=True, kw_only=True)
class LmConfig:
    stride: int | None = None
    """Of the windows that are evaluated. Those that are trained on never overlap."""

    def __post_init__(self) -> None:
        require(
            self.stride is None or self.stride > 0, f"task.stride is {self.stride}. It must be 1 or more."
        )


class Lm(Causal[LmConfig]):
    Config = LmConfig

    @classmethod
    def open(cls, paths: Sequence[str], data: DataConfig, *, cache: Path, labelled: bool = True) -> Raw:
        if not labelled or (paths and _holds_pairs(paths[0], data)):
            return Table.read(paths, data)
        return Corpus(paths, data, cache=cache)

    @classmethod
    def texts(cls, table: Table, data: DataConfig) -> Iterator[str]:
        return (row.text(column) for row in table.rows for column in _columns(data))

    @property
    def score_names(self) -> Sequence[str]:
        return ("loss", "perplexity", "accuracy")

    def for_training(self) -> Self:
        return self.with_config(LmConfig())

    def dataset(self, raw: Raw, *, labelled: bool = True) -> Dataset:
        if isinstance(raw, Corpus):
            return self._running_text(raw)
        assert isinstance(raw, Table)
        return self._pairs(raw, labelled=labelled)

    def blank_row(self) -> Arrays:
        row = super().blank_row()
        return {name: row[name] for name in row if name != "at"} | {"numbers": row["numbers"].astype(bool)}

    def predictions(self, dataset: Dataset, outputs: Sequence[Sequence[int]]) -> list[Prediction]:
        return [{"prediction": self.tokenizer.decode(ids)} for ids in outputs]

    def prompts(self, texts: Sequence[str], places: Sequence[str]) -> list[list[int]]:
        """An empty one is the end token, after which a document starts."""
        require_text(texts, places)
        prompts = [ids or [self.tokenizer.special("eos")] for ids in self.tokenizer.encode(texts)]
        for ids, place in zip(prompts, places, strict=True):
            require(
                len(ids) < self.model.max_length,
                f"{place}: this prompt has {len(ids):,} tokens, which leaves none of the model's "
                f"{self.model.max_length:,} positions to write in. Shorten it.",
            )
        return prompts

    def _running_text(self, corpus: Corpus) -> Dataset:
        store = corpus.store(self.tokenizer)
        length = self.data.length
        end = self.tokenizer.special("eos")
        require(
            store.kind == "verbatim",
            f"{store.folders[0]} holds TFRecords, or text without its line breaks. A language model needs "
            "text that was prepared with data.verbatim=true.",
        )
        stride = self.config.stride or length
        require(
            stride <= length, f"task.stride is {stride}, so windows of {length} would leave gaps. Lower it."
        )
        windows = Windows(store, length=length, stride=stride, end=end, cache=self.cache)
        summary = f"{len(windows):,} windows of {windows.tokens:,} tokens in {store.documents:,} documents"
        notes = Counter({"skipped as empty": windows.empty_documents})
        return Dataset(windows, store.fingerprint, summary, notes=notes)

    def _pairs(self, table: Table, *, labelled: bool) -> Dataset:
        prompt, completion = _columns(self.data)
        texts = [row.text(prompt) for row in table.rows]
        end = self.tokenizer.special("eos")
        references = [row.text(completion) if labelled else "" for row in table.rows]
        if labelled:
            prompts = [ids or [end] for ids in self.tokenizer.encode(texts)]
        else:
            prompts = self.prompts(texts, [row.place for row in table.rows])
        length = self.data.length
        notes = Counter[str]()

        def example(asked: list[int], written: list[int]) -> Example:
            """A prompt loses its start, but keeps half the length. Then the completion loses its end."""
            kept = asked[-max(length - len(written) - 1, length // 2) :]
            tokens = [*kept, *written, end][:length]
            notes["with the prompt truncated"] += labelled and len(kept) < len(asked)
            notes["with the completion truncated"] += len(kept) + len(written) >= length
            return Example(tokens, [], range(len(kept) - 1, len(tokens) - 1), tokens[len(kept) :])

        examples = Sequences(map(example, prompts, self.tokenizer.encode(references)), length=length)
        summary = f"{len(examples):,} prompts{' with their completions' * labelled}"
        prompts = [ids[1 - length :] for ids in prompts] if labelled else prompts
        return Dataset(examples, examples.fingerprint, summary, (), references, prompts, notes=notes)


def _columns(data: DataConfig) -> tuple[Column, Column]:
    return data.text_column("prompt", _PROMPTS), data.label_column("completion", _COMPLETIONS)


def _holds_pairs(path: str, data: DataConfig) -> bool:
    if data.label_field is not None or is_store(locate(path)):
        return data.label_field is not None
    with contextlib.suppress(InputError):  # Whatever is wrong is reported when the file is read as text.
        first = TableFile(expand([path])[0], data).first_row()
        return first is not None and first.has(_columns(data)[1])
    return False
