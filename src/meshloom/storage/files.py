"""Finding the files that a user named, opening them, and writing files that appear whole or not at all."""

import glob
import gzip
import io
import os
import shutil
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from meshloom.errors import InputError, require
from meshloom.storage.checksums import fingerprint
from meshloom.storage.paths import children, is_remote, locate, matching, put, stamp

_GZIP_MAGIC = b"\x1f\x8b\x08"


def expand(patterns: Iterable[str]) -> list[Path]:
    """The files that paths, globs and folders name: in the order given, and sorted within each."""
    files = []
    for pattern in patterns:
        require(pattern, "A data path is empty. If it comes from a shell variable, check that it is set.")
        path = locate(pattern)
        if _exists(path):
            matches = [path]
        elif glob.has_magic(pattern):
            matches = matching(pattern)
            require(matches, f"{pattern}: no file matches this pattern. Check it, and the working folder.")
        else:
            raise InputError(f"{pattern}: no such file or folder. Check the path, and the working folder.")
        # A set, because `**` matches a folder and also what is in it.
        found = {file for match in matches for file in _files_in(match)}
        require(found, f"{pattern}: this folder holds no files. Name a folder with data in it.")
        files += sorted(found, key=lambda file: file.parts)
    return files


def require_data(patterns: Sequence[str]) -> None:
    require(patterns, "There is no data. Name files, globs or folders with --data.")


def _exists(path: Path) -> bool:
    # Path.exists raises on a name that is too long.
    return path.exists() if is_remote(path) else os.path.exists(path)  # noqa: PTH110


def _files_in(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for child in children(path):
            # Hidden files are an editor's or the system's, and Spark marks finished output with _SUCCESS.
            if not child.name.startswith(".") and child.name != "_SUCCESS":
                yield from _files_in(child)
    else:
        require(path.exists(), f"{path}: this link leads nowhere. Repair or remove it.")
        require(path.is_file(), f"{path}: a pipe or device cannot be read twice. Save its data to a file.")
        yield path


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedIOBase]:
    """A file's bytes, decompressed if they are gzip, whatever the file is called."""
    try:
        with path.open("rb") as raw:
            compressed = raw.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
            raw.seek(0)
            try:
                yield gzip.GzipFile(fileobj=raw) if compressed else raw
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise InputError(
                    f"{path}: the gzip data is truncated or corrupt before byte {raw.tell():,} ({error}). "
                    "Copy or compress the file again."
                ) from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror or error}).") from None


@contextmanager
def open_atomically(path: Path) -> Iterator[io.BufferedIOBase]:
    """A local file that takes the place of `path` once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    content = content.encode() if isinstance(content, str) else content
    if is_remote(path):
        put(path, content)
    else:
        with open_atomically(path) as file:
            file.write(content)


def check_writable(name: str, *, inputs: Iterable[str]) -> None:
    """For a result that takes long to work out."""
    path = locate(name)
    require(name and not path.is_dir(), f"--out is {name!r}, which is a folder. Name a file.")
    if not is_remote(path):
        is_input = path.exists() and any(not is_remote(f) and path.samefile(f) for f in expand(inputs))
        require(not is_input, f"--out is {name}, which is also the data. Name another file.")
        parent = next(folder for folder in path.absolute().parents if folder.exists())
        require(parent.is_dir() and os.access(parent, os.W_OK), f"{name}: cannot write in {parent}.")
        require(path.is_file() or not path.exists(), f"--out is {name}, which is not a file. Leave it out.")


def sync(path: Path) -> None:
    """Wait until a local file, or a folder's list of files, is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def local_copy(path: Path, *, cache: Path) -> Path:
    """A file itself, or if it is on an object store, its copy in the cache."""
    if not is_remote(path):
        return path
    copy = cache / "downloads" / fingerprint(str(path), stamp(path))
    if not copy.exists():
        with path.open("rb") as source, open_atomically(copy) as file:
            shutil.copyfileobj(source, file)
    return copy


def cache_folder(chosen: str | None) -> Path:
    if chosen := chosen or os.environ.get("MESHLOOM_CACHE"):
        require("://" not in chosen, f"The cache is {chosen}, but must be a local folder.")
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "meshloom"
