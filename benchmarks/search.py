"""Exact and approximate search among synthetic clustered vectors, in interleaved rounds beside NumPy.

python benchmarks/search.py [VECTORS]
"""

import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from meshloom.retrieve.search import Approximate, Exact, nearest, write_approximate

WIDTH = 384
CLUSTERS = 10_000
QUERIES = 256
BEST = 10
ROUNDS = 3


def clustered(count: int, centres: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Unit vectors, each as far from its centre as that is from the origin."""
    vectors = random.standard_normal((count, WIDTH), np.float32)
    vectors += centres[random.integers(len(centres), size=count)]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main(count: int) -> None:
    random = np.random.default_rng(0)
    centres = random.standard_normal((CLUSTERS, WIDTH), np.float32)
    vectors = clustered(count, centres, random)
    queries = clustered(QUERIES, centres, random)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "cells"
        start = time.perf_counter()
        write_approximate(vectors, path, on_progress=lambda done, total: None)
        print(
            f"{count:,} vectors of {WIDTH}. The approximate index took {time.perf_counter() - start:.0f} s."
        )
        searches = {"exact": (Exact(vectors, jax.devices()), vectors.nbytes)}
        searches |= {f"{n} probes": (Approximate(path, probes=n), path.stat().st_size) for n in (8, 32, 128)}

    seconds = {name: [] for name in ("NumPy", *searches)}
    found = {}
    for _ in range(ROUNDS + 1):
        for name in seconds:
            start = time.perf_counter()
            if name == "NumPy":
                found[name] = np.argpartition(queries @ vectors.T, -BEST)[:, -BEST:]
            else:
                found[name] = nearest(searches[name][0], vectors, queries, BEST).numbers
            seconds[name].append(time.perf_counter() - start)
    for name, (_, *times) in seconds.items():
        recall = np.mean([np.isin(a, b) for a, b in zip(found[name], found["NumPy"], strict=True)])
        size = searches[name][1] if name in searches else vectors.nbytes
        print(
            f"{name:<12}recall {recall:.3f}{QUERIES / np.median(times):9,.0f} queries/s{size / 1e6:7,.0f} MB"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
