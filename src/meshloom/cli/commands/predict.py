"""`meshloom predict`."""

import collections
import itertools
import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from tyro.conf import Positional, arg

from meshloom.cli.commands.inference import DecodingFlags
from meshloom.cli.terminal import Paths
from meshloom.errors import printable, require
from meshloom.mesh.cluster import detect_cluster

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Predict(DecodingFlags):
    """Give the model's prediction for each record, in order. A pretrained encoder fills in masks."""

    texts: Annotated[Positional[tuple[str, ...]], arg(metavar="TEXT...")] = ()
    """Each in quotes, in place of --data."""
    data: Annotated[Paths, arg(metavar="PATH...")] = ()
    """Files, globs or folders, or - for standard input. They need no labels."""
    out: Annotated[str | None, arg(metavar="FILE")] = None
    """A .csv, .tsv, .parquet or .xlsx to write, or for vectors a .npy. Any other name gets JSON Lines."""
    format: Literal["jsonl", "squad", "kilt"] = "jsonl"
    """squad and kilt are what those benchmarks' own scripts score."""

    def __call__(self) -> None:
        from meshloom.inference.writers import is_array, is_table, ranked
        from meshloom.storage.files import require_data
        from meshloom.tasks.rag.task import for_kilt

        require(
            self.format == "jsonl" or not is_table(self.out or ""),
            f"--format {self.format} is JSON. Name an --out that ends in .json.",
        )
        with tempfile.TemporaryDirectory() as folder:
            paths = self._inputs(Path(folder))
            with self.load(*paths) as loaded:
                require_data(
                    paths or loaded.config.data.paths,
                    fix="Give texts, name files with --data, or pipe them to --data -.",
                )
                needed = {"squad": "qa", "kilt": "rag"}.get(self.format, loaded.config.recipe)
                require(loaded.config.recipe == needed, f"--format {self.format} is for a {needed} model.")
                require(
                    loaded.config.recipe == "embed" or not is_array(self.out or ""),
                    "A .npy file is for an embedding model's vectors. Name another --out, such as a .csv.",
                )
                predictions = loaded.predictions(paths)
                if (
                    is_table(self.out or "")
                    and loaded.config.recipe == "classify"
                    and loaded.config.task.top_k
                ):
                    predictions = map(ranked, predictions)
                if self.format == "squad":
                    self._write_answers(list(predictions))
                else:
                    self._write(map(for_kilt, predictions) if self.format == "kilt" else predictions)

    def _inputs(self, folder: Path) -> list[str]:
        """Standard input is saved first, as a file's start is read more than once."""
        from meshloom.data.in_memory import as_paths

        paths = [path for paths in self.data for path in paths]
        if self.texts:
            require(not paths, "Give texts or --data, and not both.")
            if files := [text for text in self.texts if "." in text and os.path.isfile(text)]:  # noqa: PTH113
                log.warning("%s is taken as a text. To read that file, put --data before it.", files[0])
            return as_paths(list(self.texts), folder, strings_are_texts=True)
        if "-" in paths:
            require(not detect_cluster(), "Several processes cannot share standard input. Name a file.")
            with (folder / "standard input").open("wb") as file:
                shutil.copyfileobj(sys.stdin.buffer, file)
        return [str(folder / "standard input") if path == "-" else path for path in paths]

    def _write(self, predictions: Iterator[dict[str, Any]]) -> None:
        from meshloom.inference.writers import write_predictions
        from meshloom.mesh import processes
        from meshloom.storage.paths import locate

        if processes.rank() > 0:
            collections.deque(predictions, maxlen=0)  # Every process takes part.
            return
        if self.json or not self.out:
            predictions = _printed(predictions, as_list=self.json)
        if not self.out:
            collections.deque(predictions, maxlen=0)
            return
        counter = itertools.count()
        write_predictions((each for each, _ in zip(predictions, counter, strict=False)), locate(self.out))
        print(printable(f"{next(counter):,} predictions are in {self.out}."), file=sys.stderr)

    def _write_answers(self, predictions: list[dict[str, Any]]) -> None:
        from meshloom.storage.json_files import strict_json

        answers = {each["id"]: each["prediction"] for each in predictions}
        require(len(answers) == len(predictions), "Some questions share an id. Leave out --format squad.")
        document = strict_json(answers)
        self.write_result(document, shown=document if self.json or not self.out else None)


def _printed(predictions: Iterator[dict[str, Any]], *, as_list: bool) -> Iterator[dict[str, Any]]:
    """Each as it comes: on a line of its own, or as part of one list."""
    from meshloom.storage.json_files import strict_json

    opening = "["
    for each in predictions:
        print(
            opening + strict_json(each) if as_list else strict_json(each),
            end="" if as_list else "\n",
            flush=True,
        )
        opening = ", "
        yield each
    if as_list:
        print("[]" if opening == "[" else "]")
