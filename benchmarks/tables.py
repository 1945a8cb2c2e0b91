"""Time and peak memory of `train` and `predict` on large CSVs, with a tiny model.

python benchmarks/tables.py 1000 100000 1000000     rows of SST-2's phrases, each made distinct by a number
python benchmarks/tables.py 20000 --labels 10000
"""

import argparse
import csv
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from meshloom.data.table import read_rows
from meshloom.readers.config import ReaderConfig

SST2 = Path(__file__).parents[2] / "shared/data/glue/SST-2/train.tsv.gz"
TOKENIZER = "google-bert/bert-base-uncased"


def write_csv(path: Path, *, rows: int, labels: int) -> None:
    phrases = itertools.cycle([row.fields["sentence"] for row in read_rows([str(SST2)], ReaderConfig())])
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", "label"])
        writer.writerows((n, f"{next(phrases)} {n}", f"c{n % labels}") for n in range(rows))


def measured(*arguments: Any) -> str:
    """Memory is the most that is resident, with mapped files."""
    began = time.perf_counter()
    command = [Path(sys.executable).with_name("meshloom"), *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    process.stdout.readline()
    first_line = time.perf_counter() - began
    while process.stdout.read(1 << 20):
        pass
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    first = f", the first line after {first_line:.1f} s" * (arguments[0] == "predict")
    return f"{time.perf_counter() - began:.1f} s{first}, {usage.ru_maxrss / 1e3:,.0f} MB"


def main(sizes: list[int], *, labels: int, predicts: bool) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ["MESHLOOM_CACHE"] = str(folder / "cache")
        for rows in sizes:
            data = folder / f"{rows}.csv"
            write_csv(data, rows=rows, labels=labels)
            train = [
                "train",
                "classify",
                "--size",
                "tiny",
                "--tokenizer",
                TOKENIZER,
                "--data",
                data,
                "--steps",
                1,
            ]
            for start in ("first", "second"):
                run = folder / f"{rows}-{start}"
                print(
                    f"{rows:,} rows, a run of one step, {start} start: {measured(*train, '--out', run)}",
                    flush=True,
                )
            for command in ("predict", "eval") if predicts else ():
                print(f"{rows:,} rows, {command}: {measured(command, run, '--data', data)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", type=int, nargs="+")
    parser.add_argument("--labels", type=int, default=2)
    parser.add_argument("--only-train", action="store_true")
    given = parser.parse_args()
    main(given.rows, labels=given.labels, predicts=not given.only_train)
