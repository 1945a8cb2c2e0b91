"""Choices that make one kind of device faster, and change no result beyond rounding."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from meshloom.mesh import processes
from meshloom.mesh.devices import on_accelerator
from meshloom.mesh.layout import Layout


@dataclass(frozen=True, kw_only=True)
class Tuning:
    unrolled_layers: int
    """Stacks up to this deep are unrolled. A scan compiles sooner, but copies what goes in and out of it."""
    unrolled_weights: range = range(2 * 10**9)
    """And only those of such a size, as unrolled layers keep the weights that FSDP has gathered."""
    unrolls_on_meshes: bool = True
    unpadding_cost: float
    """The share that it adds to a token's work to be gathered into attention's rows and out again."""
    max_group_tokens: int = 8192
    """By default, in a group of an exact step."""
    logits_scale: int = 1
    """How many times the usual logits the loss holds at once, where products in 16 bits outrun memory."""
    vocab_multiple: int = 1
    """Tensor cores need aligned rows, so the vocabulary is padded to this in its products."""
    online_softmax: bool = False
    """Whether the loss saves a pass over the logits, at the price of more exponentials."""
    float16_logits: bool = False
    """Whether a loss in 16 bits keeps its logits in float16. They are its largest array by far."""
    transposes_operands: bool = False
    """Whether a product copies a first operand that it needs transposed, so that the order matters."""
    weights_first: bool = False
    """Whether weights are the first operand in a product with few tokens. The CPU repacks the second."""
    fuses_greedily: bool = False
    """Whether XLA fuses whatever the cost, and across barriers, so that only arithmetic can stop it."""
    suits_single_rows: bool = False
    """Whether products are as fast with one row of a batch as with all of them."""
    recomputes: bool = False
    """Whether arithmetic is so much cheaper than memory that barriers keep XLA from saving what it has."""


TUNINGS: Mapping[str, Tuning] = {
    "cpu": Tuning(
        unrolled_layers=32,
        unrolled_weights=range(10**7, 2 * 10**9),
        unrolls_on_meshes=False,
        unpadding_cost=0.02,
        max_group_tokens=2048,
        transposes_operands=True,
        weights_first=True,
        fuses_greedily=True,
        suits_single_rows=True,
    ),
    "gpu": Tuning(
        unrolled_layers=48,
        unpadding_cost=0.1,
        logits_scale=8,
        vocab_multiple=128,
        online_softmax=True,
        float16_logits=True,
        recomputes=True,
    ),
    "tpu": Tuning(unrolled_layers=0, unpadding_cost=0.2, logits_scale=4),
}


def tuning(layout: Layout) -> Tuning:
    return TUNINGS.get(layout.open()[0].platform, TUNINGS["gpu"])


def multiply(product: Callable[..., jax.Array], a: jax.Array, b: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`product(a, b)` as `dtype`, in the form that is fastest for 16-bit operands on each processor.

    XLA's CPU kernels use bfloat16 instructions only for a float32 result, and emulate them slowly.
    """

    def as_given(a: jax.Array, b: jax.Array) -> jax.Array:
        return product(a, b, preferred_element_type=dtype)

    def on_cpu(a: jax.Array, b: jax.Array) -> jax.Array:
        if not (a.dtype == jnp.bfloat16 and every_cpu_has_bfloat16()):
            a = a.astype(jnp.float32)
            b = b.astype(jnp.float32)
        return product(a, b, preferred_element_type=jnp.float32).astype(dtype)

    if a.dtype.itemsize > 2:
        return as_given(a, b)
    return jax.lax.platform_dependent(a, b, cpu=on_cpu, default=as_given)


def einsum(formula: str, a: jax.Array, b: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    return multiply(functools.partial(jnp.einsum, formula), a, b, dtype)


def afresh(tree: Any) -> Any:
    """Outside a scan, XLA sees that it has computed something of these before, and would keep that.

    An accelerator has too little memory for it.
    """
    return jax.lax.platform_dependent(tree, cpu=lambda tree: tree, default=jax.lax.optimization_barrier)


def apart_from_products(x: jax.Array, layout: Layout) -> jax.Array:
    """`x`, for a reduction, into which XLA would fuse the products that made it, at half their speed."""
    if not tuning(layout).fuses_greedily:
        return x
    bits = jnp.finfo(x.dtype)
    return jax.lax.reduce_precision(x, bits.nexp, bits.nmant)


def to_be_summed(x: jax.Array) -> jax.Array:
    """`x`, a float32 product of two arrays. Fused with that, the CPU's sum takes ten times as long."""
    return jax.lax.platform_dependent(
        x, cpu=lambda x: jax.lax.reduce_precision(x, 8, 23), default=lambda x: x
    )


def computed_once(x: jax.Array, layout: Layout) -> jax.Array:
    """`x`. XLA would compute it again for each use, back through all the layers, but repeats no division."""
    if not tuning(layout).fuses_greedily:
        return x
    return x / jax.lax.optimization_barrier(jnp.ones_like(x))


def every_cpu_has_bfloat16() -> bool:
    """Several processes need one program, whatever their processors. They agree as a job is set up."""
    is_alone = processes.count() == 1 or on_accelerator()  # There, the CPU's branch is only traced.
    return cpu_has_bfloat16() if is_alone else _processes_have_bfloat16()


@functools.cache
def _processes_have_bfloat16() -> bool:
    return all(processes.gather(cpu_has_bfloat16()))


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 itself. Only Linux tells."""
    description = Path("/proc/cpuinfo")
    flags = description.read_text().split() if description.exists() else []
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(flags)
