"""From questions to the best passages of an index, now or from a file that holds them."""

import functools
import io
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from meshloom.errors import InputError, from_extra, require
from meshloom.mesh.layout import Layout, OneDevice
from meshloom.mesh.local import local_devices
from meshloom.retrieve.encoder import Encoder
from meshloom.retrieve.encoder_config import Role
from meshloom.retrieve.index import APPROXIMATE, Index, local_folder
from meshloom.retrieve.reranker import Reranker
from meshloom.retrieve.search import Approximate, Exact, Hits, Search, nearest
from meshloom.storage.cached_files import cached_file
from meshloom.storage.checksums import fingerprint
from meshloom.storage.files import open_atomically
from meshloom.storage.hub import at_commit

log = logging.getLogger(__name__)

SearchKind = Literal["auto", "exact", "approximate"]

_FORMAT = 1
_BLOCK = 4096  # Questions.
_FIX = "Remove it, or name another file in task.retrieved."


class Retriever:
    def __init__(
        self,
        index: Index,
        *,
        encoder: str | None,
        probes: int | None,
        layout: Layout,
        cache: Path,
        reranker: Reranker | None = None,
        rerank_depth: int = 0,
    ) -> None:
        """`encoder` says where the index's own is now. Without `probes`, the search is exact.

        A `reranker` orders the best `rerank_depth` passages anew, and gives them its own scores.
        """
        self.index = index
        self._reranker = reranker
        self._rerank_depth = rerank_depth
        self._encoder_name = encoder
        self._probes = probes
        self._layout = layout
        self._cache = cache
        require(
            probes is None or (index.folder / APPROXIMATE).is_file(),
            f"{index.folder} is only for exact search. Run `meshloom index` on it again, with --approximate.",
        )
        if encoder is not None:
            _ = self._encoder

    @property
    def fingerprint(self) -> str:
        reranking = [self._reranker.fingerprint, self._rerank_depth] if self._reranker else []
        return fingerprint(self.index.fingerprint, self._probes, *reranking)

    def __call__(self, questions: Sequence[str], count: int) -> Hits:
        if self._reranker is None:
            return self.nearest(self.question_vectors(questions), count)
        depth = min(max(self._rerank_depth, count), len(self.index))
        numbers, _ = self.nearest(self.question_vectors(questions), depth)
        texts = ([passage.full_text for passage in self.index.at(row)] for row in numbers)
        scores = np.stack(list(map(self._reranker, questions, texts)))
        best = np.argsort(-scores, axis=1, kind="stable")[:, :count]
        return Hits(np.take_along_axis(numbers, best, axis=1), np.take_along_axis(scores, best, axis=1))

    def nearest(self, vectors: np.ndarray, count: int) -> Hits:
        return nearest(self._search, self.index.vector_rows, vectors, count)

    def question_vectors(self, questions: Sequence[str]) -> np.ndarray:
        return self._encoder.alone(questions)

    def passage_vectors(self, texts: Sequence[str]) -> np.ndarray:
        """Of texts that need not be in the index."""
        return self._passage_encoder.alone(texts)

    def cached(self, questions: Sequence[str], count: int, path: Path | None) -> Hits:
        """From an HDF5 file, which is written if it is not there. The usual one is in the cache."""
        h5py = from_extra("h5py", extra="retrieval", needed_for="Cached retrieval")
        attributes = {"format": _FORMAT, "questions": fingerprint(list(questions)), "index": self.fingerprint}
        is_in_cache = path is None
        path = path or self._cache / "retrieved" / f"{fingerprint(attributes, count)}.h5"

        def write(draft: io.BufferedIOBase) -> None:
            log.info("Retrieving for %s questions, into %s.", f"{len(questions):,}", path)
            with h5py.File(draft, "w") as file:
                file.attrs.update(attributes)
                self._fill(file, questions, count, text=h5py.string_dtype())

        try:
            if is_in_cache:
                cached_file(path, write).read()
            elif not path.exists():
                with open_atomically(path) as draft:
                    write(draft)
            with h5py.File(path, "r", locking=False) as file:
                _require_same_attributes(path, dict(file.attrs), attributes)
                depth = file["numbers"].shape[1]
                require(
                    depth >= count, f"{path} holds {depth} passages for each question, not {count}. {_FIX}"
                )
                return Hits(file["numbers"][:, :count], file["scores"][:, :count])
        except (OSError, KeyError) as error:
            raise InputError(f"{path}: cannot be used as HDF5 ({error}). {_FIX}") from None

    def release(self) -> None:
        """Give the devices' memory back, until the next search."""
        for name in ("_encoder", "_passage_encoder", "_search"):
            vars(self).pop(name, None)

    def _fill(self, file: Any, questions: Sequence[str], count: int, *, text: Any) -> None:
        file.create_dataset("questions", data=[each.replace("\0", " ") for each in questions], dtype=text)
        for name, dtype in (("ids", text), ("numbers", "<i8"), ("scores", "<f4")):
            # HDF5's own checksum, which it has only for numbers, goes wherever the file is copied.
            file.create_dataset(name, (len(questions), count), dtype, fletcher32=name != "ids")
        for start in range(0, len(questions), _BLOCK):
            rows = slice(start, start + _BLOCK)
            hits = self(questions[rows], count)
            file["numbers"][rows] = hits.numbers
            file["scores"][rows] = hits.scores
            ids = [[each.id.replace("\0", " ") for each in self.index.at(row)] for row in hits.numbers]
            file["ids"][rows] = np.array(ids, object)

    @functools.cached_property
    def _encoder(self) -> Encoder:
        return self._open_encoder("question", self._encoder_name)

    @functools.cached_property
    def _passage_encoder(self) -> Encoder:
        is_the_same = len({stored["name"] for stored in self.index.record.encoders.values()}) == 1
        return self._open_encoder("passage", self._encoder_name if is_the_same else None)

    def _open_encoder(self, role: Role, name: str | None) -> Encoder:
        stored = self.index.record.encoders[role]
        folder = self.index.folder
        name = name or at_commit(stored["name"], stored.get("commit"))
        layout = OneDevice()
        try:
            encoder = Encoder(
                name,
                role,
                stored["habits"],
                layout=layout,
                cache=self._cache,
                index_format=self.index.record.format,
            )
        except InputError as error:
            advice = f"The encoder of {folder} is named by --set task.encoder=MODEL."
            raise InputError(f"{error} {advice}") from None
        require(
            encoder.fingerprint == stored["fingerprint"],
            f"{name} is not the {role} encoder that {folder} was made with ({stored['name']}, as it was "
            "then), so their vectors do not compare. Name that one with --set task.encoder=MODEL, or "
            "build another index.",
        )
        return encoder

    @functools.cached_property
    def _search(self) -> Search:
        if self._probes is None:
            return Exact(self.index.vectors, local_devices(self._layout))
        return Approximate(self.index.folder / APPROXIMATE, probes=self._probes)


def probes_for(index: str, search: SearchKind, probes: int) -> int | None:
    """None for exact search."""
    has_cells = (local_folder(index) / APPROXIMATE).exists()
    return probes if search == "approximate" or (search == "auto" and has_cells) else None


def _require_same_attributes(path: Path, found: dict[str, Any], wanted: dict[str, Any]) -> None:
    faults = {
        "format": "is not a file of retrieved passages that this version knows",
        "questions": "was made for other questions",
        "index": "was made with another index, or another kind of search",
    }
    for key, fault in faults.items():
        require(np.array_equal(found.get(key, ""), wanted[key]), f"{path} {fault}. {_FIX}")
