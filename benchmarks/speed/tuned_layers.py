"""The layers of `transformers`' models, run with meshloom's tricks.

Attention sees packed rows. Everything else sees only the real tokens, which takes shapes that change with
every step. The last layer computes only the tokens that are read, and dropout draws cheap bits.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, functional
from torch_setup import DEVICE, ON_GPU, region


def tensor(values: np.ndarray) -> Tensor:
    return torch.tensor(values.astype(np.int64), device=DEVICE)


class Packing(NamedTuple):
    """Where a flat list of tokens lies in packed rows."""

    segment_ids: Tensor
    slots: Tensor

    @classmethod
    def of(cls, segment_ids: np.ndarray) -> Self:
        return cls(tensor(segment_ids), tensor(np.flatnonzero(segment_ids)))

    def in_rows(self, x: Tensor, heads: int) -> Tensor:
        if len(x) < self.segment_ids.numel():
            x = x.new_zeros(self.segment_ids.numel(), x.shape[1]).index_copy_(0, self.slots, x)
        return x.view(*self.segment_ids.shape, heads, -1).transpose(1, 2)

    def flat(self, x: Tensor) -> Tensor:
        x = x.transpose(1, 2).reshape(self.segment_ids.numel(), -1)
        return x.index_select(0, self.slots) if len(self.slots) < len(x) else x

    def mask(self, keys: Self, *, causal: bool = False) -> Tensor:
        visible = self.segment_ids[:, None, :, None] == keys.segment_ids[:, None, None, :]
        return torch.where(visible.tril() if causal else visible, 0.0, -1e30)


class Gathered(NamedTuple):
    """The tokens whose output is read: their indices in the flat list, and rows of their own."""

    indices: Tensor
    packing: Packing


class Encoded(NamedTuple):
    hidden: Tensor
    packing: Packing


class EncoderLayer(NamedTuple):
    """The modules of BERT's or DistilBERT's layer, under the same names."""

    query: Module
    key: Module
    value: Module
    attention_dropout: Module
    out: Module
    attention_norm: Module
    up: Module
    down: Module
    dropout: Module
    mlp_norm: Module

    @classmethod
    def of_bert(cls, layer: Module) -> Self:
        return cls(
            query=layer.attention.self.query,
            key=layer.attention.self.key,
            value=layer.attention.self.value,
            attention_dropout=layer.attention.self.dropout,
            out=layer.attention.output.dense,
            attention_norm=layer.attention.output.LayerNorm,
            up=layer.intermediate.dense,
            down=layer.output.dense,
            dropout=layer.output.dropout,
            mlp_norm=layer.output.LayerNorm,
        )

    @classmethod
    def of_distilbert(cls, layer: Module) -> Self:
        return cls(
            query=layer.attention.q_lin,
            key=layer.attention.k_lin,
            value=layer.attention.v_lin,
            attention_dropout=layer.attention.dropout,
            out=layer.attention.out_lin,
            attention_norm=layer.sa_layer_norm,
            up=layer.ffn.lin1,
            down=layer.ffn.lin2,
            dropout=layer.ffn.dropout,
            mlp_norm=layer.output_layer_norm,
        )


def dropout(x: Tensor, rate: float) -> Tensor:
    if not rate or ON_GPU:
        return functional.dropout(x, rate, training=rate > 0)
    threshold = round((rate - 0.5) * 2**16)
    is_kept = _random_bits(x.numel()).view(x.shape) >= threshold
    return x * is_kept.to(x.dtype).div_(1 - rate)


def _random_bits(count: int) -> Tensor:
    """Four numbers from each draw. On a CPU, dropout then takes a third of its usual time."""
    return torch.randint(-(2**63), 2**63 - 1, ((count + 3) // 4,)).view(torch.int16)[:count]


def attend(
    qkv: list[Tensor], queries: Packing, keys: Packing, mask: Tensor, *, heads: int, rate: float, scale: float
) -> Tensor:
    q = queries.in_rows(qkv[0], heads)
    k = keys.in_rows(qkv[1], heads)
    v = keys.in_rows(qkv[2], heads)
    if ON_GPU or not rate:  # The CPU's fused kernel takes no dropout.
        attended = functional.scaled_dot_product_attention(q, k, v, mask.to(q.dtype), rate, scale=scale)
    else:
        attended = dropout(((q * scale) @ k.mT).add_(mask).softmax(-1), rate) @ v
    return queries.flat(attended)


def rate_of(module: Module) -> float:
    return module.p if module.training else 0.0


def encoder(model: Module, x: Tensor, packing: Packing, gathered: Gathered | None) -> Tensor:
    """BERT's or DistilBERT's layers."""
    is_bert = hasattr(model, "encoder")
    if is_bert:
        layers = [EncoderLayer.of_bert(layer) for layer in model.encoder.layer]
    else:
        layers = [EncoderLayer.of_distilbert(layer) for layer in model.transformer.layer]
    heads = model.config.num_attention_heads
    whole_mask = packing.mask(packing)
    for layer in layers:
        read = gathered if layer is layers[-1] else None
        mask = read.packing.mask(packing) if read else whole_mask
        x = _encoder_layer(layer, x, packing, read, mask, heads=heads, drops_attended=is_bert)
    return x


@region
def _encoder_layer(
    layer: EncoderLayer,
    x: Tensor,
    packing: Packing,
    read: Gathered | None,
    mask: Tensor,
    *,
    heads: int,
    drops_attended: bool,
) -> Tensor:
    key = layer.key(x)
    value = layer.value(x)
    queries = packing
    if read:
        x = x[read.indices]
        queries = read.packing
    qkv = [layer.query(x), key, value]
    scale = (layer.query.out_features // heads) ** -0.5
    attention_rate = rate_of(layer.attention_dropout)
    attended = attend(qkv, queries, packing, mask, heads=heads, rate=attention_rate, scale=scale)
    rate = rate_of(layer.dropout)
    x = layer.attention_norm(x + dropout(layer.out(attended), rate if drops_attended else 0.0))
    return layer.mlp_norm(x + dropout(layer.down(functional.gelu(layer.up(x))), rate))


def gpt2(model: Module, x: Tensor, packing: Packing) -> Tensor:
    mask = packing.mask(packing, causal=True)
    for layer in model.h:
        x = _gpt2_layer(layer, x, packing, mask, heads=model.config.n_head)
    return model.ln_f(x)


@region
def _gpt2_layer(layer: Module, x: Tensor, packing: Packing, mask: Tensor, *, heads: int) -> Tensor:
    rate = rate_of(layer.mlp.dropout)
    qkv = layer.attn.c_attn(layer.ln_1(x)).chunk(3, dim=1)
    attended = _causal(list(qkv), packing, mask, heads=heads, rate=rate_of(layer.attn.attn_dropout))
    x = x + dropout(layer.attn.c_proj(attended), rate)
    hidden = functional.gelu(layer.mlp.c_fc(layer.ln_2(x)), approximate="tanh")
    return x + dropout(layer.mlp.c_proj(hidden), rate)


def _causal(qkv: list[Tensor], packing: Packing, mask: Tensor, *, heads: int, rate: float) -> Tensor:
    """For rows of one example each. On a CPU, in four bands that leave out most of the hidden scores."""
    q, k, v = (packing.in_rows(x, heads) for x in qkv)
    if ON_GPU or not rate:
        return packing.flat(functional.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True))
    bands = []
    start = 0
    for band in (q * q.shape[3] ** -0.5).chunk(4, dim=2):
        stop = start + band.shape[2]
        scores = (band @ k[:, :, :stop].mT).add_(mask[:, :, start:stop, :stop])
        bands.append(dropout(scores.softmax(-1), rate) @ v[:, :, :stop])
        start = stop
    return packing.flat(torch.cat(bands, dim=2))


def t5(stack: Module, ids: Tensor, packing: Packing, source: Encoded | None = None) -> Tensor:
    """The encoder, or with a `source`, the decoder."""
    rate = rate_of(stack.dropout)
    heads = stack.config.num_heads
    width = packing.segment_ids.shape[1]
    bias = stack.block[0].layer[0].SelfAttention.compute_bias(width, width)
    mask = packing.mask(packing, causal=source is not None) + bias
    cross_mask = packing.mask(source.packing) if source else None
    x = dropout(stack.embed_tokens(ids), rate)
    for block in stack.block:
        x = _t5_block(block, x, packing, source, mask, cross_mask, heads=heads)
    return dropout(stack.final_layer_norm(x), rate)


@region
def _t5_block(
    block: Module,
    x: Tensor,
    packing: Packing,
    source: Encoded | None,
    mask: Tensor,
    cross_mask: Tensor | None,
    *,
    heads: int,
) -> Tensor:
    rate = rate_of(block.layer[0].dropout)

    def attention(layer: Module, mask: Tensor, source: Encoded | None) -> Callable[[Tensor], Tensor]:
        def branch(x: Tensor) -> Tensor:
            hidden, keys = source or Encoded(x, packing)
            qkv = [layer.q(x), layer.k(hidden), layer.v(hidden)]
            return layer.o(attend(qkv, packing, keys, mask, heads=heads, rate=rate, scale=1.0))

        return branch

    def mlp(layer: Module) -> Callable[[Tensor], Tensor]:
        return lambda x: layer.wo(dropout(layer.wi(x).relu_(), rate))

    def residual(x: Tensor, sublayer: Module, branch: Callable[[Tensor], Tensor]) -> Tensor:
        return x + dropout(branch(sublayer.layer_norm(x)), rate)

    x = residual(x, block.layer[0], attention(block.layer[0].SelfAttention, mask, None))
    if source:
        x = residual(x, block.layer[1], attention(block.layer[1].EncDecAttention, cross_mask, source))
    return residual(x, block.layer[-1], mlp(block.layer[-1].DenseReluDense))
