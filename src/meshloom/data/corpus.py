"""From the paths that a user gave to a tokenizer and a store, through the cache."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import filelock

from meshloom.data.config import DataConfig
from meshloom.data.store.encode import kind_of, passages
from meshloom.data.store.manifest import FORMAT, Shard, read_manifest
from meshloom.data.store.prepare import prepare, prepare_again
from meshloom.data.store.reader import Store, is_store
from meshloom.errors import InputError, require
from meshloom.readers.documents import PlainText, Source, TableText, WholeText, recognise
from meshloom.storage.cached_files import cached_file, report_damage
from meshloom.storage.checksums import digest, fingerprint
from meshloom.storage.files import expand, require_data
from meshloom.storage.paths import locate, remove
from meshloom.tokenization import bpe, wordpiece
from meshloom.tokenization.loading import load_stored_tokenizer, load_tokenizer
from meshloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def trained_tokenizer(texts: Iterable[str], config: DataConfig) -> Tokenizer:
    """GPT-2's kind for verbatim text, and BERT's for any other."""
    log.info("Training a tokenizer of up to %s tokens.", f"{config.vocab_size:,}")
    if config.verbatim:
        require(not config.lowercase, "A language model's tokenizer keeps letter case. Unset data.lowercase.")
        backend = bpe.train(texts, size=config.vocab_size)
    else:
        backend = wordpiece.train(texts, size=config.vocab_size, lowercase=config.lowercase is not False)
    return Tokenizer(backend, name="the tokenizer trained on the data")


class Files:
    """Files that are prepared into one store."""

    def __init__(self, patterns: Iterable[str], config: DataConfig, *, cache: Path) -> None:
        self.paths = expand(patterns)
        self.config = config
        self.cache = cache
        self._reader_config = config.reader
        self._recognise = functools.cache(functools.partial(recognise, config=self._reader_config))

    @property
    def sources(self) -> list[Source]:
        return [self._recognise(path) for path in self.paths]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Covers the content and how it is read, and not the paths."""
        sources = [(digest(source.path), _describe(source)) for source in self.sources]
        return fingerprint(sources, self.config.verbatim)

    def tokenizer(self) -> Tokenizer:
        """The one that is named, or else one trained on the text."""
        if self.config.tokenizer is not None:
            return load_tokenizer(self.config.tokenizer, lowercase=self.config.lowercase)
        size = self.config.vocab_size
        lowercase = self.config.lowercase is not False
        path = self.cache / "tokenizers" / f"{fingerprint(FORMAT, self.fingerprint, size, lowercase)}.json"

        def train() -> bytes:
            return trained_tokenizer(self.texts(), self.config).backend.to_str().encode()

        cached_file(path, lambda file: file.write(train())).read()
        return load_tokenizer(str(path))

    def prepare(self, tokenizer: Tokenizer, folder: Path, *, worker: int = 0, workers: int = 1) -> bool:
        """Do a worker's share of a store, and say whether the store is complete."""
        return prepare(
            self.paths,
            folder,
            tokenizer=tokenizer,
            config=self._reader_config,
            recognise=self._recognise,
            worker=worker,
            workers=workers,
        )

    def cached(self, tokenizer: Tokenizer) -> Path:
        """The store in the cache, which is prepared if it is not there or does not open."""
        folder = self._cached_folder(tokenizer)
        if _opens(folder):
            return folder
        with self._lock():
            if _opens(folder):
                return folder
            if is_store(folder):
                report_damage(folder)
                remove(folder)
            try:
                self.prepare(tokenizer, folder)
            except InputError:
                remove(folder)
                raise
        return folder

    def restore(self, tokenizer: Tokenizer, shard: Shard) -> None:
        """Write a damaged shard of the cached store again."""
        path = self._cached_folder(tokenizer) / shard.file
        with self._lock():
            if not (path.exists() and digest(path) == shard.sha256):  # Another process may have seen to it.
                report_damage(path)
                prepare_again(self.paths, path, tokenizer=tokenizer, recognise=self._recognise)

    def _cached_folder(self, tokenizer: Tokenizer) -> Path:
        return self.cache / "stores" / fingerprint(FORMAT, self.fingerprint, tokenizer.fingerprint)

    def _lock(self) -> filelock.BaseFileLock:
        """One process on a machine does the work for all."""
        return filelock.FileLock(self.cache / "prepare.lock")

    def texts(self) -> Iterator[str]:
        def no_text_error(path: Path) -> InputError:
            return InputError(
                f"{path} holds ids, and no text to train a tokenizer on. Name the one that made them, as in "
                "--tokenizer google-bert/bert-base-uncased or --tokenizer vocab.txt."
            )

        if kind_of(self.sources) != "text":
            raise no_text_error(self.paths[0])
        for passage in passages(self.sources):
            if passage.ids:
                raise no_text_error(passage.path)
            yield passage.text


class Corpus:
    """The files and prepared stores that some paths name. Making one checks that they all open."""

    def __init__(self, paths: Sequence[str], config: DataConfig, *, cache: Path) -> None:
        require_data(paths)
        self.config = config
        self._cache = cache
        self.parts: list[Path | Files] = []
        for are_stores, names in itertools.groupby(paths, key=_names_store):
            if are_stores:
                self.parts.extend(map(locate, names))
            else:
                self.parts.append(Files(list(names), config, cache=cache))
        self._sources = [source for part in self.parts if isinstance(part, Files) for source in part.sources]
        if self._sources:
            kind_of(self._sources)  # Refuses a mix of TFRecords and text.

    @property
    def is_prepared(self) -> bool:
        """Whether some of it is a store, and so brings a tokenizer."""
        return not all(isinstance(part, Files) for part in self.parts)

    def tokenizer(self) -> Tokenizer:
        """The one that is named, else the one in a prepared store, else one trained on the text."""
        part = next((part for part in self.parts if not isinstance(part, Files)), self.parts[0])
        if isinstance(part, Files):
            return part.tokenizer()
        if self.config.tokenizer is None:
            return load_stored_tokenizer(str(part))
        return load_tokenizer(self.config.tokenizer, lowercase=self.config.lowercase)

    @property
    def tables(self) -> list[Path]:
        """The files whose records have fields, of which one is the text."""
        return [source.path for source in self._sources if isinstance(source, TableText)]

    def texts(self) -> Iterator[str]:
        return (text for part in self.parts if isinstance(part, Files) for text in part.texts())

    def store(self, tokenizer: Tokenizer) -> Store:
        folders = [part.cached(tokenizer) if isinstance(part, Files) else part for part in self.parts]
        restorers = {
            folder: functools.partial(part.restore, tokenizer)
            for folder, part in zip(folders, self.parts, strict=True)
            if isinstance(part, Files)
        }
        store = Store(*folders, cache=self._cache, restorers=restorers)
        if store.tokenizer == tokenizer.fingerprint:
            return store
        # A newer library may serialise the same tokenizer differently.
        stored = load_stored_tokenizer(str(store.folders[0]))
        if tokenizer.fingerprint in (stored.fingerprint, stored.with_sentinels().fingerprint):
            return store
        parsed = stored.conventions.parse_control_tokens
        require(
            parsed == tokenizer.conventions.parse_control_tokens,
            f"{store.folders[0]} was prepared with data.parse_control_tokens={str(parsed).lower()}. "
            "Set the same here, or prepare it again.",
        )
        require(
            stored.is_earlier_reading_of(tokenizer),
            f"{store.folders[0]} was prepared with another tokenizer than {tokenizer.name}. "
            "Use the store's own, or prepare it again with this one.",
        )
        log.warning(
            "%s is used as an earlier version prepared it. %s has the same vocabulary, but gives some texts "
            "other ids. To have those, prepare it again.",
            store.folders[0],
            tokenizer.name,
        )
        return store


def _opens(folder: Path) -> bool:
    with contextlib.suppress(InputError, FileNotFoundError):
        read_manifest(folder)
        return True
    return False


def _describe(source: Source) -> str:
    """How a file is read, for the cache's key. To rename a source or its fields is to lose cached stores."""
    if isinstance(source, TableText) and source.config.format == "jsonl":  # As its keys have always been.
        config = source.config
        read = f"encoding={config.encoding or 'utf-8'!r}, field={config.text_field or 'text'!r}"
        return f"JsonLines(path={Path()!r}, {read}, verbatim={config.verbatim})"
    if isinstance(source, PlainText | WholeText) and source.encoding is None:
        source = replace(source, encoding="utf-8")  # Whichever is detected, it follows from the content.
    return repr(replace(source, path=Path()))


def _names_store(name: str) -> bool:
    folder = locate(name)
    if is_store(folder):
        return True
    require(
        not (folder.is_dir() and (folder / "progress/started.json").exists()),
        f"{folder} is an unfinished store. Run `meshloom data prepare` again, with all of its tasks.",
    )
    return False
