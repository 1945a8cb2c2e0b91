"""Layers for the PyTorch models. As in meshloom, weights are float32, and activations have the run's dtype.

Autocast would keep the residual stream in float32, and move twice the bytes.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

_VOCAB_MULTIPLE = 128  # cuBLAS's fastest kernels need aligned sizes.


@dataclass(frozen=True)
class Weights:
    """Tensors by their names in `transformers`, below a prefix."""

    tensors: Mapping[str, Tensor]
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Weights":
        return Weights(self.tensors, f"{self.prefix}{name}.")

    @property
    def weight(self) -> Tensor:
        return self.tensors[f"{self.prefix}weight"]

    @property
    def bias(self) -> Tensor | None:
        return self.tensors.get(f"{self.prefix}bias")


class Linear(nn.Module):
    """Several layers that read the same input become one product."""

    def __init__(self, *parts: Weights, transposed: bool = False) -> None:
        super().__init__()
        matrices = [part.weight.T if transposed else part.weight for part in parts]
        self.weight = nn.Parameter(torch.cat(matrices).contiguous())
        self.bias = None if parts[0].bias is None else nn.Parameter(torch.cat([part.bias for part in parts]))

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return functional.linear(x, self.weight.to(x.dtype), bias)


class Norm(nn.Module):
    """LayerNorm, or without a bias RMSNorm."""

    def __init__(self, weights: Weights, epsilon: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(weights.weight)
        self.bias = None if weights.bias is None else nn.Parameter(weights.bias)
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            normed = functional.rms_norm(x.float(), self.weight.shape, self.weight, self.epsilon)
        else:
            normed = functional.layer_norm(x.float(), self.weight.shape, self.weight, self.bias, self.epsilon)
        return normed.to(x.dtype)


class Words(nn.Module):
    """The embeddings, which are also the output's weights."""

    def __init__(self, table: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.vocab = len(table)
        padding = -self.vocab % _VOCAB_MULTIPLE
        self.table = nn.Parameter(functional.pad(table, (0, 0, 0, padding)))
        self.bias = None if bias is None else nn.Parameter(functional.pad(bias, (0, padding)))

    def forward(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self.table)

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        logits = functional.linear(x.flatten(0, 1), self.table.to(x.dtype), bias).float()
        is_padding = torch.arange(len(self.table), device=x.device) >= self.vocab
        return functional.cross_entropy(logits.masked_fill(is_padding, -torch.inf), labels.flatten())


def attend(query: Tensor, key: Tensor, value: Tensor, *, causal: bool) -> Tensor:
    """From [batch, seq, heads, head] to [batch, seq, embed]."""
    by_head = [x.transpose(1, 2) for x in (query, key, value)]
    is_grouped = query.shape[2] != key.shape[2]
    attended = functional.scaled_dot_product_attention(*by_head, is_causal=causal, enable_gqa=is_grouped)
    return attended.transpose(1, 2).flatten(2)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)
