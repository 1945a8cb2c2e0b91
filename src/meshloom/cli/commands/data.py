"""`meshloom data preview`, `count` and `prepare`."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import Positional, arg

from meshloom.cli.terminal import Json, Settings
from meshloom.errors import printable, require
from meshloom.mesh.cluster import worker_and_count
from meshloom.settings import override, parse_assignments

if TYPE_CHECKING:
    from meshloom.data.config import DataConfig
    from meshloom.readers.documents import Source
    from meshloom.readers.tables import TableFile

_WIDTH = 300


@dataclass(frozen=True)
class _Command:
    paths: Annotated[Positional[tuple[str, ...]], arg(metavar="PATH...")]
    """Files, globs, folders or prepared stores."""
    set: Settings = ()
    json: Json = False

    def config(self, **flags: Any) -> "DataConfig":
        from meshloom.data.config import DataConfig

        require(self.paths, "Name one or more files, globs or folders.")
        settings = {f"data.{name}": value for name, value in flags.items() if value is not None}
        return override(DataConfig(), settings | parse_assignments(self.set), prefix="data.")

    def sources(self) -> list["Source | TableFile | Path"]:
        from meshloom.data.preview import table_or_text
        from meshloom.data.store.reader import is_store
        from meshloom.readers.documents import find_sources
        from meshloom.storage.paths import locate

        config = self.config()
        found = list["Source | TableFile | Path"]()
        for path in self.paths:
            if is_store(locate(path)):
                found.append(locate(path))
            else:
                found += [table_or_text(source, config) for source in find_sources([path], config)]
        return found


@dataclass(frozen=True)
class Preview(_Command):
    """Show how the first records of each file are read."""

    limit: int = 3
    """How many records of each file."""

    def __call__(self) -> None:
        from meshloom.data.preview import preview
        from meshloom.storage.json_files import strict_json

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
                    ellipsis = "..." if len(line) > _WIDTH else ""
                    print(f"    {line[:_WIDTH]}{ellipsis}")


@dataclass(frozen=True)
class Count(_Command):
    """Count the documents, rows or TFRecords in files, checking every one."""

    def __call__(self) -> None:
        from meshloom.data.preview import count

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
    task: Annotated[str | None, arg(metavar="K/N")] = None
    """Do share K, from 0, of N. Under `launch`, srun, mpirun or a Slurm job array, that is worked out."""

    def __call__(self) -> None:
        from meshloom.data.corpus import Files
        from meshloom.data.store.reader import Store, is_store
        from meshloom.storage.files import cache_folder
        from meshloom.storage.paths import locate

        config = self.config(tokenizer=self.tokenizer)
        worker, workers = self._worker_and_count()
        require(self.out or workers == 1, "Several tasks need a store to share. Name it with --out.")
        require(
            not any(is_store(locate(path)) for path in self.paths),
            "One of these is a store. Name only files.",
        )
        tokenizer = Files(self.paths, config, cache=cache_folder(self.cache)).tokenizer()
        tokenizer = tokenizer.parsing_control_tokens(config.parse_control_tokens)
        is_for_masking = {"mask", "cls"} <= tokenizer.specials.keys()  # Gemma's has a mask token too.
        if not is_for_masking and not tokenizer.sentinels:  # It is a language model's.
            config = replace(config, verbatim=True)
        files = Files(self.paths, config, cache=cache_folder(self.cache))
        folder = locate(self.out) if self.out else files.cached(tokenizer)
        summary: dict[str, Any] = {"store": str(folder), "complete": False}
        message = f"Task {worker} of {workers} is done. The last to finish completes {folder}."
        if not self.out or files.prepare(tokenizer, folder, worker=worker, workers=workers):
            store = Store(folder)
            summary |= {"complete": True, "records": store.documents, "tokens": store.tokens}
            message = f"{store.documents:,} records and {store.tokens:,} tokens are in {folder}."
        print(json.dumps(summary) if self.json else printable(message))

    def _worker_and_count(self) -> tuple[int, int]:
        if self.task is None:
            return worker_and_count()
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", self.task)
        worker, workers = map(int, match.groups()) if match else (0, 0)
        require(worker < workers, f"--task is {self.task!r}. Write it as K/N, with K from 0 to N-1.")
        return worker, workers
