"""The most memory that `meshloom export --dtype bfloat16` takes, for float32 weights of a config's shape.

    python benchmarks/export_memory.py CONFIG_JSON [SHARD_MB]

It needs Linux. The pages of the mapped source are not counted, as the system drops them when it needs to.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from meshloom.models.config import Head
from meshloom.pretrained.configs import read_model
from meshloom.pretrained.shards import SHARD_MB, write_shards
from meshloom.pretrained.tensor_map import tensor_map


def write_source(config_file: Path, folder: Path) -> None:
    config = read_model(json.loads(config_file.read_text()), source=config_file)
    slices = tensor_map(config, config.abstract(Head("lm")), "lm")
    shapes = {name: where.shape for where in slices.values() for name in where.stored_names}
    tensors = ((name, np.ones(shape, np.float32)) for name, shape in shapes.items())
    write_shards(folder, tensors, shapes=shapes, dtype=np.dtype(np.float32), shard_mb=SHARD_MB)
    shutil.copy(config_file, folder / "config.json")


def peak_bytes(command: list[str]) -> int:
    peak = 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = max(peak, 1024 * int(found[1]))
            time.sleep(0.01)
    assert process.returncode == 0
    return peak


def main(config_file: str, shard_mb: str = str(SHARD_MB)) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "source")
        out = Path(scratch, "out")
        write_source(Path(config_file), source)
        flags = ["--out", str(out), "--dtype", "bfloat16", "--shard-mb", shard_mb]
        peak = peak_bytes([sys.executable, "-m", "meshloom", "export", str(source), *flags])
        sizes = [file.stat().st_size for file in out.glob("*.safetensors")]
    print(f"{sum(sizes) / 1e9:.1f} GB in {len(sizes)} files, with a peak of {peak / 1e9:.1f} GB")


if __name__ == "__main__":
    main(*sys.argv[1:])
