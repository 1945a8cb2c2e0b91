"""From the paths that a user gave to a tokenizer and a store, through the cache."""

import functools
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from meshloom.data import wordpiece
from meshloom.data.files import digest, write_whole
from meshloom.data.hashing import fingerprint
from meshloom.data.prepare import kind_of, passages, prepare
from meshloom.data.sources import Reading, Source, find_sources
from meshloom.data.store import FORMAT, Store, is_store
from meshloom.data.tokenizer import Tokenizer, load_tokenizer
from meshloom.errors import require

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DataConfig(Reading):
    paths: tuple[str, ...] = ()
    length: int = 128
    tokenizer: str | None = None
    vocab_size: int = 30_522
    lowercase: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.length >= 8, f"data.length (--length) is {self.length}. It must be 8 or more.")
        require(
            100 <= self.vocab_size <= 1 << 22,
            f"data.vocab_size is {self.vocab_size}. It must be from 100 to {1 << 22:,}.",
        )


@dataclass(frozen=True)
class Files:
    """Files that are prepared into one store."""

    sources: Sequence[Source]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Covers the content and how it is read, and not where it lies."""
        return fingerprint([(digest(s.path), repr(replace(s, path=Path()))) for s in self.sources])


class Corpus:
    """The files and prepared stores that some paths name. Making one checks that they all open."""

    def __init__(self, paths: Sequence[str], config: DataConfig, *, cache: Path) -> None:
        require(paths, "There is no data. Name files, globs or folders with --data.")
        self.config, self.cache = config, cache
        self.parts: list[Path | Files] = []
        for prepared, group in itertools.groupby(paths, key=lambda path: is_store(Path(path).expanduser())):
            if prepared:
                self.parts += [Path(path).expanduser() for path in group]
            else:
                self.parts.append(Files(find_sources(group, config)))
        self.sources = [source for part in self.parts if isinstance(part, Files) for source in part.sources]
        if self.sources:
            kind_of(self.sources)

    def tokenizer(self) -> Tokenizer:
        """The one that is named, else the one in a prepared store, else one trained on the text."""
        if self.config.tokenizer is not None:
            return load_tokenizer(self.config.tokenizer, lowercase=self.config.lowercase)
        if stores := [part for part in self.parts if isinstance(part, Path)]:
            return load_tokenizer(str(stores[0]))
        require(
            kind_of(self.sources) == "text",
            f"{self.sources[0].path}: TFRecords hold ids, and no text to train a tokenizer on. Name the one "
            "they were made with, as in --tokenizer google-bert/bert-base-uncased or --tokenizer vocab.txt.",
        )
        [files] = [part for part in self.parts if isinstance(part, Files)]
        size, lowercase = self.config.vocab_size, self.config.lowercase is not False
        path = self.cache / "tokenizers" / f"{fingerprint(FORMAT, files.fingerprint, size, lowercase)}.json"
        if not path.exists():
            log.info("Training a tokenizer of up to %s tokens.", f"{size:,}")
            texts = (passage.text for passage in passages(files.sources))
            write_whole(path, wordpiece.train(texts, size=size, lowercase=lowercase).to_str())
        return load_tokenizer(str(path))

    def store(self, tokenizer: Tokenizer, *, out: Path | None = None) -> Store:
        """Prepare what is not prepared yet, in the cache or in `out`."""
        store = Store(*(p if isinstance(p, Path) else self._prepared(p, tokenizer, out) for p in self.parts))
        require(
            store.tokenizer == tokenizer.fingerprint,
            f"{store.folders[0]} was prepared with another tokenizer than {tokenizer.name}. "
            "Use the store's own, or prepare it again with this one.",
        )
        return store

    def _prepared(self, files: Files, tokenizer: Tokenizer, out: Path | None) -> Path:
        if out is not None and out.exists():
            require(out.is_dir() and not any(out.iterdir()), f"{out} is in use. Choose another --out.")
        folder = out or self.cache / "stores" / fingerprint(FORMAT, files.fingerprint, tokenizer.fingerprint)
        if not is_store(folder):
            more = len(files.sources) - 1
            log.info("Preparing %s%s.", files.sources[0].path, f" and {more:,} more" if more else "")
            prepare(files.sources, tokenizer, folder)
        return folder
