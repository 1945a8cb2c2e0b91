"""Programs for the CPU that round alike on any number of threads.

Two of XLA's kernels split a sum among their threads: YNNPACK's reductions, and Eigen's products. The first
are turned off. A product goes to Eigen if its first operand is transposed, so that is done beforehand.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

OPTIONS: dict[str, str | bool] = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
}


def on_any_threads(function: Callable[..., Any]) -> Callable[..., Any]:
    """To be compiled with `OPTIONS`. Its keyword arguments must be static."""

    @functools.wraps(function)
    def rewritten(*arguments: Any, **keywords: Any) -> Any:
        trace = jax.make_jaxpr(functools.partial(function, **keywords), return_shape=True)
        jaxpr, shapes = trace(*arguments)
        outputs = core.jaxpr_as_fun(_with_plain_products(jaxpr, {}))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return rewritten


def _with_plain_products(node: Any, done: dict[int, Any]) -> Any:
    """Of a jaxpr, or of an equation's parameter. Unrolled layers share a jaxpr, and go on sharing it."""

    def rewritten(eqn: core.JaxprEqn) -> core.JaxprEqn:
        if eqn.primitive is jax.lax.dot_general_p:
            return eqn.replace(primitive=_product)
        return eqn.replace(params={name: _with_plain_products(x, done) for name, x in eqn.params.items()})

    if type(node) is tuple:  # As the branches of a cond are.
        return tuple(_with_plain_products(each, done) for each in node)
    if id(node) not in done:
        if isinstance(node, core.Jaxpr):
            done[id(node)] = node.replace(eqns=list(map(rewritten, node.eqns)))
        elif isinstance(node, core.ClosedJaxpr):
            done[id(node)] = node.replace(jaxpr=_with_plain_products(node.jaxpr, done))
    return done.get(id(node), node)


def _plain_product(a: jax.Array, b: jax.Array, *, dimension_numbers: Any, **others: Any) -> jax.Array:
    """`dot_general`. The barriers keep XLA from folding a transposition back into it."""
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    free = [axis for axis in range(a.ndim) if axis not in (*a_batch, *a_summed)]
    a = jax.lax.optimization_barrier(a.transpose(*a_batch, *free, *a_summed))
    summed = range(a.ndim - len(a_summed), a.ndim)
    product = jax.lax.dot_general(a, b, ((summed, b_summed), (range(len(a_batch)), b_batch)), **others)
    return jax.lax.optimization_barrier(product)


_product = core.Primitive("plain_product")
_product.def_impl(_plain_product)
_product.def_effectful_abstract_eval(jax.lax.dot_general_p.abstract_eval)
mlir.register_lowering(_product, mlir.lower_fun(_plain_product, multiple_results=False))
