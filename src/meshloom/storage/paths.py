"""Paths that may be on an object store."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from meshloom.errors import InputError

PathLike = str | os.PathLike[str]

# There are more connections than reading ahead takes, so that a save or the lease never waits behind it.
_BOTOCORE = {"retries": {"mode": "standard"}, "max_pool_connections": 100}
# Each scheme's extra, and its client's options. Listings are not cached, as other processes change them.
_STORES: dict[str, tuple[str, dict[str, Any]]] = {
    "s3": ("s3", {"config_kwargs": _BOTOCORE, "default_block_size": 8 << 20}),
    "gs": ("gcs", {}),
}


def locate(name: str) -> Path:
    """A local path, or for s3:// and gs:// a UPath, which has the same methods."""
    scheme = re.match(r"(\w+)://", name)
    if not scheme:
        return Path(name).expanduser()
    if scheme[1] not in _STORES:
        raise InputError(
            f"{name}: only local paths, s3:// and gs:// can be used. Copy the data to one of them."
        )
    extra, options = _STORES[scheme[1]]
    try:
        from upath import UPath

        path = UPath(name, use_listings_cache=False, **options)
        _ = path.fs
    except ImportError:
        raise InputError(f"{name}: this needs an extra. Run pip install 'meshloom[{extra}]'.") from None
    except ValueError as error:
        raise InputError(f"{name}: {error}. Write it as {scheme[0]}BUCKET/PATH.") from None
    return cast(Path, path)


def as_path_list(paths: PathLike | Sequence[PathLike]) -> list[str]:
    return [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


def absolute(name: str) -> str:
    path = locate(name)
    return name if is_remote(path) else str(path.absolute())


def glob_paths(pattern: str) -> list[Path]:
    path = locate(pattern)
    if is_remote(path):
        return [locate(f"{pattern.partition(':')[0]}://{match}") for match in client(path).glob(pattern)]
    return [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207


def is_store_failure(error: BaseException) -> bool:
    """Whether an object store's client raised this, which it does only once its own retries are spent."""
    package, _, _ = type(error).__module__.partition(".")
    return package in ("botocore", "aiobotocore", "aiohttp", "gcsfs", "google")


def children(folder: Path) -> list[Path]:
    """What is in a folder, in order. On an object store, an empty folder and a missing one are the same."""
    return sorted(folder.iterdir(), key=lambda path: path.name) if folder.is_dir() else []


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it is there."""
    if path.is_dir() and is_remote(path):
        client(path).rm(str(path), recursive=True)
    elif path.is_dir() and not path.is_symlink():
        for child in children(path):
            remove(child)
        path.rmdir()
    else:
        path.unlink(missing_ok=True)


def read_range(path: Path, start: int, stop: int) -> bytes:
    """Part of a remote file, in one request."""
    return client(path).cat_file(str(path), start=start, end=stop)


async def read_range_async(path: Path, start: int, stop: int) -> bytes:
    """The same, on the client's event loop. The underscore is how fsspec names its coroutines."""
    return await client(path)._cat_file(str(path), start=start, end=stop)


def put(path: Path, content: bytes) -> None:
    """Write a remote file, which appears whole or not at all."""
    client(path).pipe_file(str(path), content)


def upload(file: Path, path: Path) -> None:
    client(path).put_file(str(file), str(path))


def file_sizes(folder: Path) -> dict[str, int]:
    """By name, from one listing."""
    if is_remote(folder):
        entries = client(folder).ls(str(folder), detail=True)
        return {entry["name"].rpartition("/")[2]: entry["size"] for entry in entries}
    return {entry.name: entry.stat().st_size for entry in os.scandir(folder) if entry.name[0] != "."}


def file_version(path: Path) -> tuple[int, str]:
    """A file's size, and something that changes when it is written."""
    if is_remote(path):
        info = client(path).info(str(path))
        return info["size"], str(info.get("ETag") or info.get("etag"))
    stat = path.stat()
    return stat.st_size, str(stat.st_mtime_ns)


def client(path: Path) -> Any:
    """The fsspec file system of a remote path."""
    return cast(Any, path).fs


def absolute_if_there(name: str) -> str:
    """For a model, which may be on the hub."""
    return absolute(name) if locate(name).exists() else name
