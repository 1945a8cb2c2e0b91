"""`meshloom data preview`, `count` and `prepare`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import Positional, arg

from meshloom.cli.terminal import Json, Settings, printable
from meshloom.errors import require
from meshloom.settings import override, parse_assignments

if TYPE_CHECKING:
    from meshloom.data.corpus import DataConfig
    from meshloom.data.sources import Source

_WIDTH = 300


@dataclass(frozen=True)
class _Command:
    paths: Annotated[Positional[tuple[str, ...]], arg(metavar="PATH...")]
    """Files, globs, folders or prepared stores."""
    set: Settings = ()
    json: Json = False

    def config(self, **flags: Any) -> "DataConfig":
        from meshloom.data.corpus import DataConfig

        require(self.paths, "Name one or more files, globs or folders.")
        settings = {f"data.{name}": value for name, value in flags.items() if value is not None}
        return override(DataConfig(), settings | parse_assignments(self.set), prefix="data.")

    def sources(self) -> list["Source | Path"]:
        from meshloom.data.sources import find_sources
        from meshloom.data.store import is_store

        config, found = self.config(), list["Source | Path"]()
        for path in self.paths:
            found += [Path(path)] if is_store(Path(path)) else find_sources([path], config)
        return found


@dataclass(frozen=True)
class Preview(_Command):
    """Show how the first records of each file are read."""

    limit: int = 3
    """How many records of each file."""

    def __call__(self) -> None:
        from meshloom.data.jsonio import strict_json
        from meshloom.data.survey import preview

        require(0 < self.limit < 2**31, f"--limit is {self.limit}. It must be 1 or more.")
        files = [preview(source, limit=self.limit) for source in self.sources()]
        if self.json:
            print(strict_json({"files": files}))
            return
        for file in files:
            print(printable(f"{file['path']} ({file['format']})"))
            for number, record in enumerate(file["records"], start=1):
                print(f"  record {number}")
                for name, value in record.get("features", record).items():
                    line = printable(f"{name}: {value}")
                    print(f"    {line[:_WIDTH]}{'...' if len(line) > _WIDTH else ''}")


@dataclass(frozen=True)
class Count(_Command):
    """Count the documents or TFRecords in files, checking every one."""

    def __call__(self) -> None:
        from meshloom.data.survey import count

        files = [count(source) for source in self.sources()]
        total = sum(file["records"] for file in files)
        if self.json:
            print(json.dumps({"records": total, "files": files}))
            return
        for file in files:
            print(printable(f"{file['records']:>13,}  {file['path']} ({file['format']})"))
        print(f"{total:>13,}  records in all")


@dataclass(frozen=True)
class Prepare(_Command):
    """Tokenise files once, into a store that is itself valid --data."""

    tokenizer: Annotated[str | None, arg(metavar="MODEL")] = None
    """A hub name, folder, tokenizer.json or vocab.txt. Without it, one is trained on the data."""
    out: Annotated[str | None, arg(metavar="DIR")] = None
    """Where to put the store. Without it, it goes in the cache, where `train` finds it."""
    cache: Annotated[str | None, arg(metavar="DIR")] = None
    """The default is ~/.cache/meshloom."""

    def __call__(self) -> None:
        from meshloom.data.corpus import Corpus
        from meshloom.data.files import cache_folder

        corpus = Corpus(self.paths, self.config(tokenizer=self.tokenizer), cache=cache_folder(self.cache))
        require(
            len(corpus.parts) == 1 and corpus.sources, "One of these is a store already. Name only files."
        )
        store = corpus.store(corpus.tokenizer(), out=Path(self.out).expanduser() if self.out else None)
        folder = str(store.folders[0])
        if self.json:
            print(json.dumps({"store": folder, "records": store.documents, "tokens": store.tokens}))
        else:
            print(printable(f"{store.documents:,} records and {store.tokens:,} tokens are in {folder}."))
