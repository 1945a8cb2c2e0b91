"""Whether a job's attention runs in the accelerator's own kernel, and if it does not, why."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np

from meshloom.config.run_config import RunConfig
from meshloom.errors import require
from meshloom.mesh import processes
from meshloom.mesh.layout import OneDevice
from meshloom.nn import blockwise, fused
from meshloom.nn.context import Kernel
from meshloom.nn.segments import Segments

log = logging.getLogger(__name__)

KERNELS: dict[str, Kernel] = {"gpu": "cudnn", "tpu": "splash"}
_TOLERANCE = 0.02  # Of the largest number. bfloat16 rounds to 0.004, and a wrong mask is off by 0.3 or more.


def choose_kernel(config: RunConfig, *, backend: str, training: bool) -> Kernel | None:
    wanted = config.execution.attention
    kernel = KERNELS.get(backend)
    if wanted == "plain" or config.is_own or (kernel is None and wanted == "auto"):
        return None
    # The processes must all compile the same program.
    reason = next(filter(None, processes.gather(_obstacle(config, kernel, training=training))), None)
    require(not reason or wanted == "auto", f"execution.attention is fused, but {reason}.")
    if reason:
        log.info("Attention is not fused, because %s.", reason)
    return None if reason else kernel


def _obstacle(config: RunConfig, kernel: Kernel | None, *, training: bool) -> str | None:
    model = config.model
    dtype = config.train.dtype
    if kernel is None:
        return "JAX finds no GPU or TPU (for one, run pip install 'meshloom[cuda]' or 'meshloom[tpu]')"
    if dtype == "float32":
        return "the kernels do not compute in float32 (try --dtype bfloat16)"
    if model.has_position_bias:
        return "the kernels do not take T5's position bias"
    if training and model.attention_dropout:
        return "a kernel's dropout would depend on the layout (try --set model.attention_dropout=0)"
    if kernel == "cudnn" and config.execution.deterministic:
        return "cuDNN's gradients vary from run to run, and --deterministic is set"
    found = (trial(kernel, head=model.head_size or 0, dtype=dtype, causal=each) for each in (False, True))
    return next(filter(None, found), None)


@functools.cache
def trial(kernel: Kernel, *, head: int, dtype: str, causal: bool) -> str | None:
    """What goes wrong when the kernel meets packed rows on this device, if anything does."""
    random = np.random.default_rng(0)
    q, k, v, dmixed = (jnp.asarray(random.normal(size=(2, 200, 2, head)), dtype) for _ in range(4))
    ids = np.array([np.repeat([1, 2, 3, 0], [5, 140, 35, 20]), np.ones(200)], np.int32)
    segments = Segments(jnp.asarray(ids), jnp.tile(jnp.arange(200), (2, 1)))

    def results(attend: functools.partial[jax.Array]) -> np.ndarray:
        def forward(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            return attend(q * head**-0.5, k.swapaxes(1, 2), v.swapaxes(1, 2), segments, segments)

        mixed, pull_back = jax.vjp(jax.jit(forward), q, k, v)
        return np.array([mixed, *pull_back(dmixed)], np.float32)

    expected = results(functools.partial(blockwise.attend, causal=causal))
    try:
        found = results(functools.partial(fused.attend, kernel, causal=causal, layout=OneDevice()))
    except Exception as error:  # Each release and device refuses in its own way.
        return f"the {kernel} kernel does not run here ({str(error).strip().partition(chr(10))[0]})"
    difference = np.abs(found - expected).max() / np.abs(expected).max()
    return None if difference <= _TOLERANCE else f"the {kernel} kernel is off by {difference:.2g} in a trial"
