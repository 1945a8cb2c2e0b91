"""Input tokens/s for the default `lm` batch from an object store that answers late, and from a disk.

.venv/bin/python benchmarks/object_input.py

The client is the real one. The server is a few lines of S3 on loopback, which holds each answer back.
The store has its full size, but its shards are links to one file, so server and disk read from memory.
Each row starts with no pages, and is timed from before its first step.
"""

import asyncio
import gc
import multiprocessing
import os
import socket
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from aiohttp import web

from meshloom.data.batches import Batches, StepsByExamples
from meshloom.data.order import WINDOW, Order
from meshloom.data.store import manifest
from meshloom.data.store.reader import Store
from meshloom.storage import page_cache
from meshloom.storage.checked import PAGE
from meshloom.storage.paths import locate
from meshloom.tasks.lm.windows import Windows

BATCH = 512
LENGTH = 1024
SHARD_TOKENS = 1 << 22  # About what `data prepare` makes of English.
WINDOW_BYTES = 2 * WINDOW * LENGTH


def write_store(folder: Path, *, windows: int) -> None:
    random = np.random.default_rng(0)
    columns = {
        "tokens": random.integers(50_256, size=SHARD_TOKENS, dtype="<u2"),
        "starts_line": random.random(SHARD_TOKENS) < 0.02,
        "documents": np.arange(0, SHARD_TOKENS, 1000, dtype="<u4"),
    }
    shard = manifest.write_shard(folder / "0.bin", columns)
    shards = [replace(shard, file=f"{n}.bin") for n in range(windows * WINDOW * LENGTH // SHARD_TOKENS)]
    for each in shards[1:]:
        (folder / each.file).hardlink_to(folder / shard.file)
    manifest.write_manifest(folder, manifest.Manifest("verbatim", "", shards))


def serve(listener: socket.socket, root: Path, latency: float, requests: Any) -> None:
    async def listing(request: web.Request) -> web.Response:
        await asyncio.sleep(latency)
        files = [(str(file.relative_to(root)), file.stat().st_size) for file in root.glob("store/*")]
        found = [(key, size) for key, size in files if key.startswith(request.query.get("prefix", ""))]
        rows = "".join(f"<Contents><Key>{key}</Key><Size>{size}</Size></Contents>" for key, size in found)
        return web.Response(
            text=f"<ListBucketResult><KeyCount>{len(found)}</KeyCount>{rows}</ListBucketResult>"
        )

    async def content(request: web.Request) -> web.Response:
        await asyncio.sleep(latency)
        requests.value += 1
        path = root / request.match_info["key"]
        if not path.is_file():
            raise web.HTTPNotFound
        start, stop, _ = request.http_range.indices(path.stat().st_size)
        with path.open("rb") as file:
            body = os.pread(file.fileno(), stop - start, start)
        return web.Response(body=body, status=206 if "Range" in request.headers else 200)

    application = web.Application()
    application.add_routes([web.get("/bucket", listing), web.get("/bucket/{key:.+}", content)])
    web.run_app(application, sock=listener, print=None)


@dataclass(frozen=True)
class Case:
    name: str
    is_remote: bool = True
    reads_ahead: bool = True
    length: int = LENGTH


def windows_of(folder: Path, cache: Path, length: int = LENGTH) -> Windows:
    return Windows(Store(folder), length=length, stride=length, separator=[50_256], cache=cache)


def step_times(examples: Windows, *, batch: int, seconds: float) -> list[float]:
    """When each step's batch was ready."""
    steps = StepsByExamples(batch, len(examples))
    batches = Batches(examples, Order(len(examples), seed=0), steps)
    start = time.perf_counter()
    times = [0.0]
    while times[-1] < seconds:
        batches[len(times) - 1]
        times.append(time.perf_counter() - start)
    return times[1:]


def main(latency: float = 0.05, seconds: float = 60, windows: int = 4) -> None:
    """Reads for `seconds` in each way, and at least one step, from a store of that many shuffle `windows`."""
    cases = [
        Case("disk", is_remote=False),
        Case("object store, reading ahead"),
        Case("the same at length 4,096, whose window is twice the cache", length=4 * LENGTH),
        Case("object store, without reading ahead", reads_ahead=False),
    ]
    with (
        tempfile.TemporaryDirectory() as name,
        socket.create_server(("127.0.0.1", 0), backlog=256) as listener,
    ):
        root = Path(name)
        write_store(root / "store", windows=windows)
        os.environ |= {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{listener.getsockname()[1]}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{listener.getsockname()[1]}",
            "AWS_ACCESS_KEY_ID": "none",
            "AWS_SECRET_ACCESS_KEY": "none",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }
        spawn = multiprocessing.get_context("spawn")
        requests = spawn.Value("q", lock=False)
        server = spawn.Process(target=serve, args=(listener, root, latency, requests), daemon=True)
        server.start()
        remote = locate("s3://bucket/store")
        remote.exists()  # Waits for the server.
        print(f"A store of {windows} shuffle windows of {WINDOW_BYTES / 2**30:.0f} GB.")
        print(f"A cache of {page_cache.CACHED_PAGES * PAGE / 2**30:.0f} GB, and a latency of {latency} s.")
        start = time.perf_counter()
        windows_of(remote, root / "cache")
        print(f"Indexing it, once for each machine: {time.perf_counter() - start:.1f} s.\n")
        print("| from | steps | first step, s | tokens/s, first 16 steps | tokens/s, all | requests a step |")
        print("| --- | --- | --- | --- | --- | --- |")
        for case in cases:
            gc.collect()  # Ends the last case's requests.
            examples = windows_of(remote if case.is_remote else root / "store", root / "cache", case.length)
            examples.is_remote &= case.reads_ahead
            before = requests.value
            batch = BATCH * LENGTH // case.length
            times = step_times(examples, batch=batch, seconds=seconds if case.is_remote else seconds / 4)
            first, whole = (len(part) * BATCH * LENGTH / part[-1] for part in (times[:16], times))
            per_step = (requests.value - before) / len(times)
            speeds = f"{times[0]:.2f} | {first:,.0f} | {whole:,.0f}"
            print(f"| {case.name} | {len(times)} | {speeds} | {per_step:.0f} |")
            del examples
        server.kill()


if __name__ == "__main__":
    tyro.cli(main)
