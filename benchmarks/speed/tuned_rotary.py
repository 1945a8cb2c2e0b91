"""The tuned loop's layers for the models with rotary positions. Neither has dropout."""

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import scaled_dot_product_attention
from torch_setup import ON_GPU, region
from tuned_layers import Packing

Sinusoids = tuple[Tensor, Tensor]
BAND = 128


def llama(model: Module, ids: Tensor, positions: Tensor, packing: Packing) -> Tensor:
    """For rows of one example each."""
    x = model.embed_tokens(ids)
    sinusoids = model.rotary_emb(x, positions[None])
    for layer in model.layers:
        x = _llama_layer(layer, x, packing, sinusoids)
    return model.norm(x)


@region
def _llama_layer(layer: Module, x: Tensor, packing: Packing, sinusoids: Sinusoids) -> Tensor:
    attention = layer.self_attn
    heads = attention.config.num_attention_heads
    kv_heads = attention.config.num_key_value_heads
    normed = layer.input_layernorm(x)
    q = packing.in_rows(_rotated(attention.q_proj(normed), sinusoids), heads)
    k = packing.in_rows(_rotated(attention.k_proj(normed), sinusoids), kv_heads)
    v = packing.in_rows(attention.v_proj(normed), kv_heads)
    attended = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    x = x + attention.o_proj(packing.flat(attended))
    return x + layer.mlp(layer.post_attention_layernorm(x))


def modernbert(model: Module, ids: Tensor, positions: Tensor, packing: Packing) -> Tensor:
    x = model.embeddings(ids)
    reach = model.config.sliding_window
    full = packing.mask(packing)
    indices = torch.arange(full.shape[-1], device=x.device)
    sliding = full.masked_fill((indices[:, None] - indices).abs() > reach, -1e30)
    sinusoids = {kind: model.rotary_emb(x, positions[None], kind) for kind in set(model.config.layer_types)}
    for layer in model.layers:
        is_sliding = layer.attention_type == "sliding_attention"
        mask = sliding if is_sliding else full
        x = _modernbert_layer(layer, x, packing, sinusoids[layer.attention_type], mask, reach * is_sliding)
    return model.final_norm(x)


@region
def _modernbert_layer(
    layer: Module, x: Tensor, packing: Packing, sinusoids: Sinusoids, mask: Tensor, reach: int
) -> Tensor:
    heads = layer.config.num_attention_heads
    q, k, v = layer.attn.Wqkv(layer.attn_norm(x)).chunk(3, dim=1)
    q, k, v = (packing.in_rows(each, heads) for each in (_rotated(q, sinusoids), _rotated(k, sinusoids), v))
    mask = mask.to(q.dtype)
    if reach and not ON_GPU:
        attended = _in_bands(q, k, v, mask, reach)
    else:
        attended = scaled_dot_product_attention(q, k, v, mask)
    x = x + layer.attn.Wo(packing.flat(attended))
    return x + layer.mlp(layer.mlp_norm(x))


def _in_bands(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, reach: int) -> Tensor:
    bands = []
    for start in range(0, q.shape[2], BAND):
        queries = slice(start, start + BAND)
        keys = slice(max(start - reach, 0), start + BAND + reach)
        seen = (q[:, :, queries], k[:, :, keys], v[:, :, keys], mask[:, :, queries, keys])
        bands.append(scaled_dot_product_attention(*seen))
    return torch.cat(bands, dim=2)


def _rotated(x: Tensor, sinusoids: Sinusoids) -> Tensor:
    cos, sin = (each[0, :, None] for each in sinusoids)
    by_head = x.unflatten(1, (-1, cos.shape[-1]))
    first, second = by_head.chunk(2, dim=-1)
    return (by_head * cos + torch.cat([-second, first], dim=-1) * sin).flatten(1).to(x.dtype)
