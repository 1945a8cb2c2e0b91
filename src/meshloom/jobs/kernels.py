"""Whether a job's attention runs in the accelerator's own kernel, and if it does not, why."""

import functools
import logging
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from meshloom.config.run_config import RunConfig
from meshloom.errors import require
from meshloom.mesh import processes
from meshloom.mesh.layout import OneDevice
from meshloom.nn.attention.kernels import KERNELS
from meshloom.nn.attention.plain import PLAIN
from meshloom.nn.attention.spec import AttentionSpec, Backend, Feature
from meshloom.nn.context import Kernel
from meshloom.nn.inputs import Segments

log = logging.getLogger(__name__)

PLATFORM_KERNELS: dict[str, Kernel] = {"gpu": "cudnn", "tpu": "splash"}
_TOLERANCE = 0.02  # Of the largest number. bfloat16 rounds to 0.004, and a wrong mask is off by 0.3 or more.
_REASONS: Mapping[Feature, str] = {
    "bias": "the kernel does not take a position bias",
    "dropout": "a kernel's dropout would depend on the layout (try --set model.attention_dropout=0)",
}


def choose_kernel(config: RunConfig, *, backend: str, training: bool) -> Kernel | None:
    wanted = config.execution.attention
    kernel = PLATFORM_KERNELS.get(backend)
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
    missing = sorted(model.attention_features(training=training) - KERNELS[kernel].features)
    if missing:
        return _REASONS.get(missing[0], f"the {kernel} kernel has no {missing[0].replace('_', ' ')}")
    if kernel == "cudnn" and config.execution.deterministic:
        return "cuDNN's gradients vary from run to run, and --deterministic is set"
    problems = (
        trial(kernel, head=model.head_size, group_size=model.group_size, dtype=dtype, causal=causal)
        for causal in (False, True)
    )
    return next(filter(None, problems), None)


@functools.cache
def trial(kernel: Kernel, *, head: int, group_size: int, dtype: str, causal: bool) -> str | None:
    """What goes wrong when the kernel meets packed rows on this device, if anything does."""
    random = np.random.default_rng(0)
    ids = np.array([np.repeat([1, 2, 3, 0], [5, 140, 35, 20]), np.ones(200)], np.int32)
    segments = Segments(jnp.asarray(ids), jnp.tile(jnp.arange(200), (2, 1)))
    spec = AttentionSpec(segments, segments, causal=causal, group_size=group_size)
    q, dout = jnp.asarray(random.normal(size=(2, 2, 200, 2 * group_size, head)), dtype)
    k, v = jnp.asarray(random.normal(size=(2, 2, 2, 200, head)), dtype)

    def results(backend: Backend) -> np.ndarray:
        def forward(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            out = backend.attend(q * head**-0.5, k, v, spec, OneDevice())
            # What padding attends to is up to the back end.
            return jnp.where(ids[..., None, None] > 0, out, 0)

        out, vjp = jax.vjp(jax.jit(forward), q, k, v)
        return np.concatenate([np.asarray(x, np.float32).ravel() for x in (out, *vjp(dout))])

    expected = results(PLAIN)
    try:
        found = results(KERNELS[kernel])
    except Exception as error:  # Each release and device refuses in its own way.
        first_line = str(error).strip().partition("\n")[0]
        return f"the {kernel} kernel does not run here ({first_line})"
    difference = np.abs(found - expected).max() / np.abs(expected).max()
    return None if difference <= _TOLERANCE else f"the {kernel} kernel is off by {difference:.2g} in a trial"
