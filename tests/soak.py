"""Kill a run at random moments, resume it each time, and compare its end with that of an unbroken run.

.venv/bin/python tests/soak.py --kills 50
"""

import random
import re
import tempfile
import time
from pathlib import Path

import tyro
from helpers import exported, finish, losses, saved_steps, small_flags, spawn, wait_until, write_corpus


def main(kills: int = 50, seed: int = 0):
    chance = random.Random(seed)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        out = folder / "killed"
        settings = {"train.steps": 20 * kills, "checkpoint.keep": 1}
        command = ["train", *small_flags(write_corpus(folder), settings), "--cache", folder / "cache"]
        began = time.monotonic()
        status, output = finish(spawn(*command, "--out", folder / "unbroken"))
        assert status == 0, output

        start_up = time.monotonic() - began
        in_saves = 0
        for kill in range(1, kills + 1):
            began = time.monotonic()
            since = time.time()
            process = spawn(*command, "--out", out, "--checkpoint-every", 2)
            if kill % 5:  # Most land among steps and saves, and every fifth in the start and the restore.
                more = chance.randint(1, 7)
                wait_until(lambda since=since, more=more: steps_since(out, since) >= more, process)
                start_up = time.monotonic() - began
                time.sleep(chance.uniform(0, 0.5))
            else:
                time.sleep(chance.uniform(0.3, 0.9) * start_up)
            process.kill()
            status, output = finish(process)
            assert status == -9, f"The run ended before it was killed:\n{output}"
            assert "damaged" not in output, output
            saved = saved_steps(out)
            in_save = len(list(out.glob("checkpoints/*"))) > len(saved)
            in_saves += in_save
            print(f"kill {kill}: checkpoints {saved}{', in a save' * in_save}", flush=True)

        status, output = finish(spawn(*command, "--out", out))
        assert status == 0, output
        assert losses(out).tolist() == losses(folder / "unbroken").tolist()
        assert exported(out) == exported(folder / "unbroken")
        print(
            f"After {kills} kills, {in_saves} with a save unfinished, losses and weights are bit-identical."
        )


def steps_since(out, moment):
    log = out / "metrics.jsonl"
    times = re.findall(r'"time": ([\d.]+),', log.read_text()) if log.exists() else []
    return sum(float(logged) > moment for logged in times)


if __name__ == "__main__":
    tyro.cli(main)
