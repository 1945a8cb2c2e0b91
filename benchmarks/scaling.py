"""How preparing, seeking and packing scale. Linux only, as it reads memory from /proc.

.venv/bin/python benchmarks/scaling.py
"""

import gzip
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

from meshloom.data.batches import Batches, StepsByExamples
from meshloom.data.order import Order
from meshloom.data.store.reader import Store
from meshloom.tasks.pretraining.from_text import TextExamples
from meshloom.tasks.pretraining.masking import PretrainingConfig
from meshloom.tokenization.loading import load_tokenizer


def prepare(corpus: Path, store: Path) -> tuple[float, float]:
    """The command's seconds, and the most anonymous memory that it held, in MB."""
    command = ["data", "prepare", corpus, "--out", store, "--cache", corpus.parent / "cache"]
    start = time.perf_counter()
    peak = 0
    with subprocess.Popen([sys.executable, "-m", "meshloom", *command], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, int(found[1]) if found else 0)
            time.sleep(0.02)
    if process.returncode:
        raise SystemExit("Preparing failed.")
    return time.perf_counter() - start, peak / 1000


def main(text: Path = Path("../shared/data/wikitext-2/wiki.valid.raw.gz"), megabytes: int = 50) -> None:
    """Repeats a gzipped text to a size and to ten times that, and prepares each with a new tokenizer."""
    content = gzip.decompress(text.read_bytes())
    with tempfile.TemporaryDirectory() as name:
        for size in (megabytes, 10 * megabytes):
            corpus = Path(name, f"{size}.txt")
            store = Path(name, f"{size}")
            with corpus.open("wb") as file:
                file.writelines([content] * round(size * 1e6 / len(content)))
            seconds, memory = prepare(corpus, store)
            print(f"prepare {corpus.stat().st_size / 1e6:.0f} MB: {seconds:.1f} s, {memory:.0f} MB of memory")

        tokenizer = load_tokenizer(str(store))
        examples = TextExamples(Store(store), tokenizer, PretrainingConfig(), length=128, cache=Path(name))
        steps = StepsByExamples(size=2048, total=2048 * 20_000_000)
        batches = Batches(examples, Order(len(examples), seed=0), steps, shards=64)
        start = time.perf_counter()
        real = [batches[10_000_000].arrays.tokens.mask]
        print(f"seek to step 10,000,000 and build its batch of 2,048: {time.perf_counter() - start:.2f} s")
        real += [batches[10_000_001 + n].arrays.tokens.mask for n in range(19)]
        tokens = sum(x.sum() for x in real)
        slots = sum(x.size for x in real)
        print(f"20 such batches: {tokens / (time.perf_counter() - start):,.0f} tokens/s")
        print(f"fill over 64 devices: {tokens / slots:.1%}, and {min(x.mean() for x in real):.1%} at worst")


tyro.cli(main)
