"""Promise 15 at length, by the command line, and what FSDP saves in an exact run.

python benchmarks/exact.py hashes [FAMILY...]   on 1, 3, 4 and 7 devices, 2 processes, and with kills
python benchmarks/exact.py memory               the peak of each of four processes
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from meshloom.rundir.logs import read_log

TEXT = "../shared/data/text/tiny-shakespeare.txt.gz"
STEPS = 200
SMALL = (
    f"--data {TEXT} --eval-fraction 0.01 --size tiny --exact --steps {STEPS} --batch 30 --length 64 "
    "--set train.exact_groups=8 --set data.vocab_size=1000 --set model.embed=64 --set model.mlp=192 "
    "--set model.dropout=0.1 --set model.attention_dropout=0.1"
)
FAMILIES = {
    "BERT": f"bert-pretrain {SMALL} --optimizer lamb",
    "Llama": f"lm {SMALL} --set model.architecture=llama --optimizer muon --dtype bfloat16",
    "T5": f"t5-pretrain {SMALL} --optimizer adafactor",
}
# The mesh, the processes, and the threads of each.
PLACES = [("data=1", 1, 1), ("data=3", 1, 9), ("fsdp=4", 1, 12), ("data=7", 1, 21), ("fsdp=2", 2, 2)]
AFTER_KILLS = ["data=1", "data=3", "fsdp=4", "data=7", "fsdp=2", "data=1"]
KILLED_AFTER = 33  # Steps. The checkpoints are 10 apart, so some are taken twice.


def start(arguments: Sequence[object], *, processes: int = 1, threads: int | None = None) -> subprocess.Popen:
    launch = ["launch", "-n", processes, "--"] if processes > 1 else []
    command = [sys.executable, "-m", "meshloom", *map(str, [*launch, *arguments])]
    env = os.environ | ({"PJRT_NPROC": str(threads)} if threads else {})
    return subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def finish(process: subprocess.Popen) -> None:
    _, errors = process.communicate()
    if process.returncode:
        raise SystemExit(errors)


def digest(out: Path) -> str:
    """Of every loss, every held-out score, and the exported weights."""
    losses = [(row["step"], row["loss"], row["grad_norm"]) for row in read_log(out, "metrics")]
    assert len(losses) == STEPS
    logged = json.dumps([losses, list(read_log(out, "eval"))]).encode()
    return hashlib.sha256(logged + (out / "export/model.safetensors").read_bytes()).hexdigest()[:12]


def killed_and_resumed(job: list[str], out: Path) -> None:
    for number, mesh in enumerate(AFTER_KILLS, start=1):
        process = start(["train", *job, "--mesh", mesh, "--out", out, "--checkpoint-every", 10])
        if number == len(AFTER_KILLS):
            finish(process)
            return
        while not out.exists() or sum(1 for _ in read_log(out, "metrics")) < number * KILLED_AFTER:
            if process.poll() is not None:
                raise SystemExit(f"It ended before its kill: {process.communicate()[1]}")
            time.sleep(0.02)
        process.kill()
        process.communicate()


def hashes(*families: str) -> None:
    for family in families or FAMILIES:
        job = FAMILIES[family].split()
        found = set()
        with tempfile.TemporaryDirectory() as folder:
            for mesh, processes, threads in PLACES:
                out = Path(folder, f"{mesh}-{processes}")
                finish(
                    start(["train", *job, "--mesh", mesh, "--out", out], processes=processes, threads=threads)
                )
                found.add(digest(out))
                print(f"{family}, {mesh}, {processes} x {threads} threads: {digest(out)}", flush=True)
            out = Path(folder, "killed")
            killed_and_resumed(job, out)
            print(f"{family}, killed {len(AFTER_KILLS) - 1} times: {digest(out)}", flush=True)
            if found != {digest(out)}:
                raise SystemExit("These differ.")


def memory() -> None:
    job = f"lm --data {TEXT} --size small --steps 3 --batch 4 --length 64 --set data.vocab_size=1000".split()
    for exact in ([], ["--exact", "--set", "train.exact_groups=4"]):
        for mesh in ("data=4", "fsdp=4"):
            with tempfile.TemporaryDirectory() as out:
                finish(start(["train", *job, *exact, "--mesh", mesh, "--out", out], processes=4))
                peak = max(row["peak_memory_bytes"] for row in read_log(Path(out), "metrics"))
            print(f"{'exact' if exact else 'ordinary'}, {mesh}: {peak / 1e6:,.0f} MB", flush=True)


if __name__ == "__main__":
    {"hashes": hashes, "memory": memory}[sys.argv[1]](*sys.argv[2:])
