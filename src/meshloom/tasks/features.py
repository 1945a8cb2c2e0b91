"""The first part of a task, on the host: from files to records, and from those to examples."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar

import numpy as np
import tokenizers

from meshloom.data.batches import Examples
from meshloom.data.config import DataConfig
from meshloom.data.corpus import Corpus, trained_tokenizer
from meshloom.data.order import MixtureSource
from meshloom.data.table import Table, read_rows
from meshloom.mesh.layout import Layout
from meshloom.models.config import Head, ModelConfig
from meshloom.pretrained.kept_files import KeptFiles
from meshloom.readers.rows import Column, Row
from meshloom.readers.tables import IN_MEMORY
from meshloom.storage.cache import Entry, cached, source_hash
from meshloom.storage.cached_files import cached_file
from meshloom.storage.checksums import digest, fingerprint
from meshloom.storage.files import expand
from meshloom.storage.paths import absolute
from meshloom.tokenization.tokenizer import Tokenizer

C = TypeVar("C")
"""The dataclass of a task's own settings, whose keys start with `task.`."""
Mode = Literal["train", "eval", "predict"]
"""What some data is for. Data to predict on needs no labels."""
Records = Corpus | Table | Mapping[str, Corpus | Table]
"""Data that has been found and checked, but not tokenised. A mixture has some for each of its tasks."""


class Computed(Sequence[Any]):
    """A list whose items are made when they are asked for."""

    def __init__(self, length: int, item: Callable[[int], Any]) -> None:
        self._numbers = range(length)
        self._item = item

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        numbers = self._numbers[index]
        return list(map(self._item, numbers)) if isinstance(numbers, range) else self._item(numbers)


@dataclass(frozen=True)
class Dataset:
    examples: Examples
    fingerprint: str
    summary: str
    records: Sequence[Any] = ()
    """What the task keeps of each row of a table, to score it or to word its prediction."""
    references: Sequence[Any] = ()
    """The right answer for each record."""
    prompts: Sequence[Sequence[int]] = ()
    """For a task whose predictions are generated."""
    notes: Counter[str] = field(default_factory=Counter)
    """How many records were truncated, skipped and so on."""
    row_numbers: np.ndarray | None = None
    """Of each record in its table, for a task that may leave some out."""
    part: str | None = None
    """Which task of a mixture the records belong to."""
    mixture: tuple[MixtureSource, ...] = ()


@dataclass(frozen=True)
class Features(ABC, Generic[C]):
    config: C
    data: DataConfig
    model: ModelConfig
    cache: Path
    layout: Layout
    kept_files: KeptFiles = field(default_factory=dict, kw_only=True)
    """Those of the model, such as its chat template, which its export will have."""
    usual_parts: ClassVar[int] = 1
    """How many rows like `blank_row` an example takes."""
    reading_settings: ClassVar[tuple[str, ...]] = ()
    """Those of the task that no export has, but that `eval` needs to read a run's own held-out data."""

    @staticmethod
    def usual_columns(data: DataConfig) -> Sequence[Column]:
        """Of a table."""
        return [data.text_column()]

    def columns(self, row: Row) -> Sequence[Column] | None:
        """Those that it reads from this row's file, or None if that cannot be told."""
        return self.usual_columns(self.data)

    def rows(self, data: DataConfig, mode: Mode) -> Iterator[Row]:
        return read_rows(data.paths, data)

    def read(self, data: DataConfig, mode: Mode) -> Records:
        return self.table(data, mode)

    def table(self, data: DataConfig, mode: Mode) -> Table:
        """The rows, through the cache."""
        files = [expand(paths) for paths in (data.paths, data.target_paths)]
        source = fingerprint([list(map(digest, paths)) for paths in files])
        in_memory = [path for path in files[0] if IN_MEMORY.fullmatch(path.name)]
        names = [
            absolute(str(path)) for paths in files for path in paths if path not in in_memory
        ]  # For errors.
        key = type(self).__name__, mode == "predict", asdict(data.reader), names
        cache = (
            None if in_memory and mode != "train" else self.cache
        )  # Or each call would leave a copy there.
        return Table.cached(lambda: self.rows(data, mode), cache=cache, key=key, source=source)

    def read_held_out(self, datasets: Mapping[str, DataConfig]) -> dict[str, Records]:
        return {name: self.read(data, "eval") for name, data in datasets.items()}

    def strata(self, table: Table) -> Iterable[int]:
        """A hash of each row's class, if there are classes, so that a held-out part has its share of each."""
        return ()

    def groups(self, table: Table) -> np.ndarray | None:
        """A hash for each row, if those that share one must be held out or sampled together."""
        return None

    def texts(self, table: Table) -> Iterable[str]:
        """To train a tokenizer on. A task that reads only running text needs none."""
        return ()

    def train_tokenizer(self, records: Records) -> Tokenizer:
        if isinstance(records, Corpus):
            return records.tokenizer()
        assert isinstance(records, Table)
        if "input_ids" in records[0].fields:
            raise records[0].error(
                "this holds ids, and no text to train a tokenizer on. Name the one that made them with "
                "--tokenizer, or its model with --init."
            )
        return self.cached_tokenizer(records, lambda: trained_tokenizer(self.texts(records), self.data))

    def cached_tokenizer(self, table: Table, train: Callable[[], Tokenizer]) -> Tokenizer:
        path = self.cache / "tokenizers" / f"{fingerprint(source_hash(), self._key(table))}.json"
        if not self.is_cacheable(table):
            return train()
        cached_file(path, lambda file: file.write(train().backend.to_str().encode())).read()
        return Tokenizer(tokenizers.Tokenizer.from_file(str(path)), name="the tokenizer trained on the data")

    def is_cacheable(self, table: Table) -> bool:
        return table.key is not None

    def cached(
        self, table: Table, key: Any, fill: Callable[[Entry], None], *, cacheable: bool = True
    ) -> Entry:
        """Some work on a table, which is done once for these settings and this `key`."""
        cache = self.cache if cacheable and self.is_cacheable(table) else None
        return cached(cache, (self._key(table), repr(key)), fill)

    def with_decided(self, table: Table, key: Any, decide: Callable[[], Any]) -> Self:
        """With the config that a pass through the table gives."""
        entry = self.cached(table, ("config", key), lambda entry: entry.facts.update(asdict(decide())))
        values = {name: tuple(x) if isinstance(x, list) else x for name, x in entry.facts.items()}
        return self.with_config(type(self.config)(**values))

    def tokenised(
        self,
        table: Table,
        tokenizer: Tokenizer,
        mode: Mode,
        write: Callable[[Entry, Table, Tokenizer, Mode, Counter[str]], None],
        *,
        cacheable: bool = True,
        key: Any = None,
    ) -> tuple[Entry, Counter[str]]:
        """The arrays that `write` makes of a table, and its notes."""

        def fill(entry: Entry) -> None:
            entry.facts["notes"] = notes = Counter[str]()
            write(entry, table, tokenizer, mode, notes)
            if mode != "predict":  # That counts over all its parts.
                tokenizer.text_counts.report()

        entry = self.cached(table, (mode, tokenizer.cache_key, key), fill, cacheable=cacheable)
        return entry, Counter(entry.facts["notes"])

    def _key(self, table: Table) -> Any:
        data = replace(self.data, paths=(), target_paths=(), tokenizer=None)
        return table.key, type(self).__name__, repr(self.config), repr(data), self.model.architecture

    def starting_from(self, files: KeptFiles) -> Self:
        """With the pretrained model's files, and any that the settings put in their place."""
        return replace(self, kept_files=files)

    @property
    def adds_tokens(self) -> bool:
        """Whether the model's vocabulary is to grow with what `adapt_tokenizer` adds."""
        return False

    def adapt_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer

    def resolve(self, records: Records, tokenizer: Tokenizer, head: Head | None) -> Self:
        """With the settings filled in that follow from the data, and from the pretrained model's head."""
        return self

    def for_training(self, records: Records) -> Self:
        """With the settings that only a model's own training data may decide."""
        return self

    def with_config(self, config: C) -> Self:
        return replace(self, config=config)

    @abstractmethod
    def dataset(self, records: Records, tokenizer: Tokenizer, mode: Mode) -> Dataset: ...

    @abstractmethod
    def blank_row(self) -> Any:
        """A row of a batch at full length, for a look at the step without any data."""

    @abstractmethod
    def shown_labels(self, row: Any, tokenizer: Tokenizer) -> Mapping[int, str]:
        """For the preview of a row: the tokens that carry loss, each with its label, or "" for itself."""
