"""The layers of `transformers`' models, run with meshloom's tricks and one that it lacks.

Attention sees packed rows. Everything else sees only the real tokens, which takes shapes that change with
every step. The last layer computes only the places that are read, and dropout draws cheap bits.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, functional
from torch_setup import DEVICE


def tensor(values: np.ndarray) -> Tensor:
    return torch.tensor(values.astype(np.int64), device=DEVICE)


class Tokens(NamedTuple):
    """Where a flat list of tokens lies in packed rows."""

    segments: Tensor
    slots: Tensor

    @classmethod
    def of(cls, segments: np.ndarray) -> Self:
        return cls(tensor(segments), tensor(np.flatnonzero(segments)))

    def in_rows(self, x: Tensor, heads: int) -> Tensor:
        if len(x) < self.segments.numel():
            x = x.new_zeros(self.segments.numel(), x.shape[1]).index_copy_(0, self.slots, x)
        return x.view(*self.segments.shape, heads, -1).transpose(1, 2)

    def flat(self, x: Tensor) -> Tensor:
        x = x.transpose(1, 2).reshape(self.segments.numel(), -1)
        return x.index_select(0, self.slots) if len(self.slots) < len(x) else x

    def mask(self, held: Self, *, causal: bool = False) -> Tensor:
        visible = self.segments[:, None, :, None] == held.segments[:, None, None, :]
        return torch.where(visible.tril() if causal else visible, 0.0, -1e30)


class Places(NamedTuple):
    """Those that are read: which tokens they are, and rows of their own."""

    index: Tensor
    tokens: Tokens


def drop(x: Tensor, rate: float) -> Tensor:
    if not rate or DEVICE == "cuda":
        return functional.dropout(x, rate, training=rate > 0)
    return x * (_random_bits(x.numel()).view(x.shape) >= round((rate - 0.5) * 2**16)).to(x.dtype).div_(
        1 - rate
    )


def _random_bits(count: int) -> Tensor:
    """Four numbers from each draw. On a CPU, dropout then takes a third of its usual time."""
    return torch.randint(-(2**63), 2**63 - 1, ((count + 3) // 4,)).view(torch.int16)[:count]


def attend(
    qkv: list[Tensor], asking: Tokens, held: Tokens, mask: Tensor, *, heads: int, rate: float, scale: float
) -> Tensor:
    q = asking.in_rows(qkv[0], heads)
    k = held.in_rows(qkv[1], heads)
    v = held.in_rows(qkv[2], heads)
    if DEVICE == "cuda" or not rate:  # The CPU's fused kernel takes no dropout.
        mixed = functional.scaled_dot_product_attention(q, k, v, mask.to(q.dtype), rate, scale=scale)
    else:
        mixed = drop(((q * scale) @ k.mT).add_(mask).softmax(-1), rate) @ v
    return asking.flat(mixed)


def rate_of(module: Module) -> float:
    return module.p * module.training


def encoder(model: Module, x: Tensor, tokens: Tokens, places: Places | None) -> Tensor:
    """BERT's or DistilBERT's layers."""
    is_bert = hasattr(model, "encoder")
    heads = model.config.num_attention_heads
    layers = (model.encoder if is_bert else model.transformer).layer
    mask = tokens.mask(tokens)
    for layer in layers:
        query, key, value, weights, out, first_norm, up, down, dropout, last_norm = _parts(layer, is_bert)
        keys = key(x)
        values = value(x)
        asking = tokens
        if places and layer is layers[-1]:
            x = x[places.index]
            asking = places.tokens
            mask = places.tokens.mask(tokens)
        scale = (x.shape[1] // heads) ** -0.5
        rate = rate_of(dropout)
        mixed = attend(
            [query(x), keys, values], asking, tokens, mask, heads=heads, rate=rate_of(weights), scale=scale
        )
        x = first_norm(x + drop(out(mixed), rate * is_bert))
        x = last_norm(x + drop(down(functional.gelu(up(x))), rate))
    return x


def _parts(layer: Module, is_bert: bool) -> tuple[Module, ...]:
    if is_bert:
        a = layer.attention.self
        b = layer.attention.output
        c = layer.output
        up = layer.intermediate.dense
        return a.query, a.key, a.value, a.dropout, b.dense, b.LayerNorm, up, c.dense, c.dropout, c.LayerNorm
    a = layer.attention
    c = layer.ffn
    norms = (layer.sa_layer_norm, layer.output_layer_norm)
    return a.q_lin, a.k_lin, a.v_lin, a.dropout, a.out_lin, norms[0], c.lin1, c.lin2, c.dropout, norms[1]


def gpt2(model: Module, x: Tensor, tokens: Tokens) -> Tensor:
    config = model.config
    mask = tokens.mask(tokens, causal=True)
    rate = rate_of(model.h[0].mlp.dropout)
    for layer in model.h:
        qkv = layer.attn.c_attn(layer.ln_1(x)).chunk(3, dim=1)
        mixed = _causal(list(qkv), tokens, mask, heads=config.n_head, rate=rate_of(layer.attn.attn_dropout))
        x = x + drop(layer.attn.c_proj(mixed), rate)
        x = x + drop(
            layer.mlp.c_proj(functional.gelu(layer.mlp.c_fc(layer.ln_2(x)), approximate="tanh")), rate
        )
    return model.ln_f(x)


def _causal(qkv: list[Tensor], tokens: Tokens, mask: Tensor, *, heads: int, rate: float) -> Tensor:
    """For rows of one example each. On a CPU, in four bands that leave out most of the hidden scores."""
    q, k, v = (tokens.in_rows(x, heads) for x in qkv)
    if DEVICE == "cuda" or not rate:
        return tokens.flat(functional.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True))
    bands = []
    start = 0
    for band in (q * q.shape[3] ** -0.5).chunk(4, dim=2):
        stop = start + band.shape[2]
        scores = (band @ k[:, :, :stop].mT).add_(mask[:, :, start:stop, :stop])
        bands.append(drop(scores.softmax(-1), rate) @ v[:, :, :stop])
        start = stop
    return tokens.flat(torch.cat(bands, dim=2))


def t5(side: Module, ids: Tensor, tokens: Tokens, source: tuple[Tensor, Tokens] | None = None) -> Tensor:
    """The encoder, or with a `source`, the decoder."""
    rate = rate_of(side.dropout)
    heads = side.config.num_heads
    width = tokens.segments.shape[1]
    bias = side.block[0].layer[0].SelfAttention.compute_bias(width, width)
    mask = tokens.mask(tokens, causal=source is not None) + bias
    cross_mask = tokens.mask(source[1]) if source else None

    def attention(a: Module, mask: Tensor, held: tuple[Tensor, Tokens] | None) -> Callable[[Tensor], Tensor]:
        def branch(x: Tensor) -> Tensor:
            vectors, where = held or (x, tokens)
            qkv = [a.q(x), a.k(vectors), a.v(vectors)]
            return a.o(attend(qkv, tokens, where, mask, heads=heads, rate=rate, scale=1.0))

        return branch

    def add(x: Tensor, part: Module, branch: Callable[[Tensor], Tensor]) -> Tensor:
        return x + drop(branch(part.layer_norm(x)), rate)

    x = drop(side.embed_tokens(ids), rate)
    for block in side.block:
        x = add(x, block.layer[0], attention(block.layer[0].SelfAttention, mask, None))
        if source:
            x = add(x, block.layer[1], attention(block.layer[1].EncDecAttention, cross_mask, source))
        mlp = block.layer[-1].DenseReluDense
        x = add(x, block.layer[-1], lambda x, mlp=mlp: mlp.wo(drop(mlp.wi(x).relu_(), rate)))
    return drop(side.final_layer_norm(x), rate)
