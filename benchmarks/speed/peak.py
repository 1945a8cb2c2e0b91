"""The machine's peak: large matrix products, and nothing else. Each turn is the best of a few."""

import json
import sys
import time

import jax
import jax.numpy as jnp
from protocol import PLAN, reply

size = 2048 if jax.default_backend() == "cpu" else 8192
x = jax.random.normal(jax.random.key(0), (size, size), PLAN["dtype"])
product = jax.jit(lambda x: jnp.dot(x, x, precision="highest" if PLAN["dtype"] == "float32" else None))
reply(device=x.devices().pop().device_kind, on_gpu=jax.default_backend() != "cpu")
while json.loads(sys.stdin.readline()):
    times = []
    for _ in range(4):
        start = time.perf_counter()
        product(x).block_until_ready()
        times.append(time.perf_counter() - start)
    reply(flops_per_second=2 * size**3 / min(times))
