"""Programs for the CPU that round alike on any number of threads.

Two of XLA's kernels split a sum among their threads: YNNPACK's reductions, and Eigen's products. The first
are turned off. A product goes to Eigen if its first operand is transposed, so that is done beforehand.
"""

import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import mlir

log = logging.getLogger(__name__)

OPTIONS: dict[str, str | bool] = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": "tree_reduction_rewriter",  # It makes a maximum ten times as slow.
}


def on_any_threads(function: Callable[..., Any]) -> Callable[..., Any]:
    """To be compiled with `OPTIONS`. Its keyword arguments must be static."""

    @functools.wraps(function)
    def rewritten(*arguments: Any, **keywords: Any) -> Any:
        trace = jax.make_jaxpr(functools.partial(function, **keywords), return_shape=True)
        jaxpr, shapes = trace(*arguments)
        outputs = core.jaxpr_as_fun(_with_stand_ins(jaxpr, {}))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return rewritten


def _with_stand_ins(node: Any, done: dict[int, Any]) -> Any:
    """Of a jaxpr, or of an equation's parameter. Unrolled layers share a jaxpr, and go on sharing it."""

    def rewritten(eqn: core.JaxprEqn) -> core.JaxprEqn:
        if eqn.primitive is jax.lax.conv_general_dilated_p:
            _warn_of_convolutions()
        params = {name: _with_stand_ins(each, done) for name, each in eqn.params.items()}
        return eqn.replace(primitive=_STAND_INS.get(eqn.primitive, eqn.primitive), params=params)

    if type(node) is tuple:  # As the branches of a cond are.
        return tuple(_with_stand_ins(each, done) for each in node)
    if id(node) not in done:
        if isinstance(node, core.Jaxpr):
            done[id(node)] = node.replace(eqns=list(map(rewritten, node.eqns)))
        elif isinstance(node, core.ClosedJaxpr):
            done[id(node)] = node.replace(jaxpr=_with_stand_ins(node.jaxpr, done))
    return done.get(id(node), node)


@functools.cache
def _warn_of_convolutions() -> None:
    log.warning(
        "On a CPU, convolutions round by the number of threads, which follows the cores and the devices. "
        "For this run to be exact, give each start the same PJRT_NPROC, such as 24."
    )


def _product(a: jax.Array, b: jax.Array, *, dimension_numbers: Any, **others: Any) -> jax.Array:
    """`dot_general`. The barriers keep XLA from folding a transposition back into it."""
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    free = [axis for axis in range(a.ndim) if axis not in (*a_batch, *a_summed)]
    a = jax.lax.optimization_barrier(a.transpose(*a_batch, *free, *a_summed))
    summed = range(a.ndim - len(a_summed), a.ndim)
    product = jax.lax.dot_general(a, b, ((summed, b_summed), (range(len(a_batch)), b_batch)), **others)
    return jax.lax.optimization_barrier(product)


def _sum(x: jax.Array, *, axes: tuple[int, ...], **_: Any) -> jax.Array:
    """`reduce_sum`, in the forms that XLA's own code does fast, and with short runs of additions."""
    last = x.ndim - 1
    if x.dtype != jnp.float32 or len(axes) == 0 or tuple(axes) == (last,):
        return jax.lax.reduce_sum(x, axes)
    if last in axes:
        return _sum(jax.lax.optimization_barrier(x.sum(last)), axes=tuple(set(axes) - {last}))
    if sorted(axes) != list(range(len(axes))):
        return jax.lax.reduce_sum(x, axes)
    rows = math.prod(x.shape[: len(axes)])
    ones = jax.lax.optimization_barrier(jnp.ones(rows))
    return jnp.tensordot(ones, jax.lax.collapse(x, 0, len(axes)), 1, precision="highest")


def _stand_in(primitive: core.Primitive, function: Callable[..., jax.Array]) -> core.Primitive:
    stand_in = core.Primitive(f"steady_{primitive.name}")
    stand_in.def_impl(function)
    stand_in.def_effectful_abstract_eval(primitive.abstract_eval)
    mlir.register_lowering(stand_in, mlir.lower_fun(function, multiple_results=False))
    return stand_in


_STAND_INS = {
    jax.lax.dot_general_p: _stand_in(jax.lax.dot_general_p, _product),
    jax.lax.reduce_sum_p: _stand_in(jax.lax.reduce_sum_p, _sum),
}
