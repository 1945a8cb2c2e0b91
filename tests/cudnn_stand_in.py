"""NumPy behind JAX's two primitives for cuDNN, reading their operands as XLA hands them to the kernel.

Lengths and offsets are read flat, and an offset counts numbers from the start of its array. Whatever lies in
no segment is left as NaN. Each call counts its own runs to draw dropout's masks.
"""

import functools
import itertools
from dataclasses import dataclass, field

import jax
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir


@dataclass
class Device:
    is_hopper: bool = True
    calls: list = field(default_factory=list)
    """For each call that was compiled: its pass, and how its rows came."""
    fault: str | None = None


DEVICE = Device()


@pytest.fixture
def stand_in_for_cudnn(monkeypatch):
    vars(DEVICE).update(vars(Device()))
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91002)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: DEVICE.is_hopper)
    return DEVICE


def segments(q, k, query_lengths, key_lengths, query_offsets, key_offsets):
    """Each one's row for a bias, and its queries and keys among all the batch's tokens."""
    if not query_offsets.size:
        for row in range(len(q)):
            yield row, *(slice(row * x.shape[1], (row + 1) * x.shape[1]) for x in (q, k))
        return
    assert query_offsets.shape == (len(q), query_lengths.shape[1] + 1)
    sides = []
    for x, lengths, offsets in ((q, query_lengths, query_offsets), (k, key_lengths, key_offsets)):
        assert lengths.dtype == offsets.dtype == np.int32
        lengths = lengths.ravel()
        starts, remainders = np.divmod(offsets.ravel()[: lengths.size + 1], x[0, 0].size)
        assert not remainders.any()
        assert (lengths <= np.minimum(np.diff(starts), x.shape[1])).all()
        assert starts[-1] <= len(x) * x.shape[1]
        assert lengths[: np.count_nonzero(lengths)].all()
        sides.append([slice(start, start + n) for start, n in zip(starts, lengths, strict=False) if n])
    yield from ((0, queries, keys) for queries, keys in zip(*sides, strict=True))


def kernel(run, parameters, q, k, v, bias, *rest):
    """The forward pass, or with statistics, an output and its gradient at the end, the backward."""
    is_backward = len(rest) > 6
    causal = parameters["mask_type"] == cudnn.MaskType.CAUSAL
    window = parameters["sliding_window_length"]
    scale = parameters["scale"]
    rate = parameters["dropout_rate"]
    has_bias, has_dbias = parameters["variadic_args"]
    assert causal or not window
    run = 0 if DEVICE.fault == "frozen masks" else next(run)
    random = np.random.default_rng(
        [parameters["seed"], run + (is_backward and DEVICE.fault == "other masks")]
    )
    group = q.shape[2] // k.shape[2]

    def read(x, tokens, repeats=1):
        return x.reshape(-1, *x.shape[2:])[tokens].astype(float).swapaxes(0, 1).repeat(repeats, axis=0)

    def write(x, tokens, values):
        by_head = values.reshape(x.shape[2], -1, *values.shape[1:]).sum(axis=1)
        x.reshape(-1, *x.shape[2:])[tokens] = by_head.swapaxes(0, 1)

    out, dq, dk, dv = (np.full(x.shape, np.nan, x.dtype) for x in (q, q, k, v))
    statistics = np.full((max(rest[0].size, len(q)), q.shape[2], q.shape[1]), np.nan, np.float32)
    dbias = np.zeros(bias.shape)
    for number, (row, queries, keys) in enumerate(segments(q, k, *rest[:4])):
        scores = scale * read(q, queries) @ read(k, keys, group).mT
        _, n, seq = scores.shape
        if has_bias:
            scores += bias[row % len(bias), :, :n, :seq].astype(float) * (DEVICE.fault != "no bias")
        distance = np.arange(n)[:, None] - np.arange(seq)
        if causal:
            reach = np.inf if DEVICE.fault == "no window" else window or np.inf
            scores = np.where((distance >= 0) & (distance < reach), scores, -np.inf)
        kept = (random.random(scores.shape) >= rate) / (1 - rate * (DEVICE.fault != "unscaled"))
        statistics[number, :, :n] = np.logaddexp.reduce(scores, axis=-1)
        logsumexp = (rest[6] if is_backward else statistics)[number, :, :n, None]
        weights = np.exp(np.minimum(scores - logsumexp, 0))
        write(out, queries, (weights * kept) @ read(v, keys, group))
        if is_backward:
            dout = read(rest[8], queries)
            mean = (dout * read(rest[7], queries)).sum(axis=-1, keepdims=True)
            dscores = weights * (dout @ read(v, keys, group).mT * kept - mean)
            write(dq, queries, scale * dscores @ read(k, keys, group))
            write(dk, keys, scale * dscores.mT @ read(q, queries))
            write(dv, keys, (weights * kept).mT @ dout)
            if has_dbias:
                dbias[row % len(bias), :, :n, :seq] += dscores
    return [dq, dk, dv, dbias.astype(bias.dtype)][: 3 + has_dbias] if is_backward else [out, statistics]


def lower(primitive, name, *operands, **parameters):
    bias = operands[3]
    form = "offsets" if operands[6].size else "mask" if bias.ndim == 4 and len(bias) > 1 else "flag"
    DEVICE.calls.append((name, form))
    results, _ = primitive.abstract_eval(*map(jax.typeof, operands), **parameters)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    run = functools.partial(kernel, itertools.count(), parameters)
    return jax.pure_callback(lambda *arrays: run(*map(np.asarray, arrays)), shapes, *operands)


for name, primitive in (
    ("forward", cudnn._dot_product_attention_fwd_p),
    ("backward", cudnn._dot_product_attention_bwd_p),
):
    mlir.register_lowering(primitive, mlir.lower_fun(functools.partial(lower, primitive, name)), "cpu")
