"""GPT-2, BERT and Llama in plain PyTorch, for rows that each hold one whole example."""

from collections.abc import Mapping
from typing import Any

import torch
from peer_layers import Linear, Norm, Weights, Words, attend, rotate
from torch import Tensor, nn
from torch.nn import functional

Batch = dict[str, Tensor]
"""The arrays of one of meshloom's batches, by the dotted paths of its fields."""
Settings = Mapping[str, Any]
"""meshloom's `model.` settings."""


class Model(nn.Module):
    blocks: nn.ModuleList

    def forward(self, batch: Batch) -> Tensor:
        x = self.embed(batch)
        for block in self.blocks:
            x = block(x)
        return self.loss(x, batch)

    def embed(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def loss(self, x: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError


class Gpt2Block(nn.Module):
    def __init__(self, weights: Weights, settings: Settings) -> None:
        super().__init__()
        self.heads = settings["heads"]
        self.attention_norm = Norm(weights / "ln_1", settings["norm_epsilon"])
        self.qkv = Linear(weights / "attn.c_attn", transposed=True)
        self.out = Linear(weights / "attn.c_proj", transposed=True)
        self.mlp_norm = Norm(weights / "ln_2", settings["norm_epsilon"])
        self.up = Linear(weights / "mlp.c_fc", transposed=True)
        self.down = Linear(weights / "mlp.c_proj", transposed=True)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        x = x + self.out(attend(*qkv.unbind(2), causal=True))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))


class Gpt2(Model):
    def __init__(self, weights: Weights, settings: Settings, *, length: int, dtype: torch.dtype) -> None:
        super().__init__()
        body = weights / "transformer"
        self.dtype = dtype
        self.length = length
        self.words = Words((body / "wte").weight)
        self.positions = nn.Parameter((body / "wpe").weight)
        self.blocks = nn.ModuleList(Gpt2Block(body / "h" / n, settings) for n in range(settings["layers"]))
        self.norm = Norm(body / "ln_f", settings["norm_epsilon"])

    def embed(self, batch: Batch) -> Tensor:
        return (self.words(batch["tokens.ids"]) + self.positions[: self.length]).to(self.dtype)

    def loss(self, x: Tensor, batch: Batch) -> Tensor:
        return self.words.loss(self.norm(x), batch["labels"])


class BertBlock(nn.Module):
    def __init__(self, weights: Weights, settings: Settings) -> None:
        super().__init__()
        self.heads = settings["heads"]
        self.qkv = Linear(*(weights / "attention.self" / name for name in ("query", "key", "value")))
        self.out = Linear(weights / "attention.output.dense")
        self.attention_norm = Norm(weights / "attention.output.LayerNorm", settings["norm_epsilon"])
        self.up = Linear(weights / "intermediate.dense")
        self.down = Linear(weights / "output.dense")
        self.mlp_norm = Norm(weights / "output.LayerNorm", settings["norm_epsilon"])
        self.dropout = nn.Dropout(settings["dropout"])

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, self.heads, -1))
        x = self.attention_norm(x + self.dropout(self.out(attend(*qkv.unbind(2), causal=False))))
        return self.mlp_norm(x + self.dropout(self.down(functional.gelu(self.up(x)))))


class Bert(Model):
    def __init__(self, weights: Weights, settings: Settings, *, length: int, dtype: torch.dtype) -> None:
        super().__init__()
        embeddings = weights / "bert.embeddings"
        layers = weights / "bert.encoder.layer"
        head = weights / "cls.predictions"
        self.dtype = dtype
        self.length = length
        self.words = Words((embeddings / "word_embeddings").weight, head.bias)
        self.positions = nn.Parameter((embeddings / "position_embeddings").weight)
        self.types = nn.Parameter((embeddings / "token_type_embeddings").weight)
        self.norm = Norm(embeddings / "LayerNorm", settings["norm_epsilon"])
        self.dropout = nn.Dropout(settings["dropout"])
        self.blocks = nn.ModuleList(BertBlock(layers / n, settings) for n in range(settings["layers"]))
        self.transform = Linear(head / "transform.dense")
        self.transform_norm = Norm(head / "transform.LayerNorm", settings["norm_epsilon"])
        self.pooler = Linear(weights / "bert.pooler.dense")
        self.next_sentence = Linear(weights / "cls.seq_relationship")

    def embed(self, batch: Batch) -> Tensor:
        # A lookup's gradient would add every token to one of two rows, atomically.
        types = torch.where(batch["tokens.type_ids"][..., None] > 0, self.types[1], self.types[0])
        x = self.words(batch["tokens.ids"]) + self.positions[: self.length] + types
        return self.dropout(self.norm(x)).to(self.dtype)

    def loss(self, x: Tensor, batch: Batch) -> Tensor:
        """As in meshloom, the head sees only the positions that are predicted."""
        masked = x.gather(1, batch["indices"][..., None].expand(-1, -1, x.shape[2]))
        masked = self.transform_norm(functional.gelu(self.transform(masked)))
        pair_logits = self.next_sentence(self.pooler(x[:, 0]).tanh()).float()
        pair_loss = functional.cross_entropy(pair_logits, batch["is_random_next"][:, 0])
        return self.words.loss(masked, batch["labels"]) + pair_loss


class LlamaBlock(nn.Module):
    def __init__(self, weights: Weights, settings: Settings, *, length: int) -> None:
        super().__init__()
        self.heads = [settings["heads"], settings["kv_heads"], settings["kv_heads"]]
        self.attention_norm = Norm(weights / "input_layernorm", settings["norm_epsilon"])
        self.qkv = Linear(*(weights / "self_attn" / name for name in ("q_proj", "k_proj", "v_proj")))
        self.out = Linear(weights / "self_attn.o_proj")
        self.mlp_norm = Norm(weights / "post_attention_layernorm", settings["norm_epsilon"])
        self.gate_and_up = Linear(weights / "mlp.gate_proj", weights / "mlp.up_proj")
        self.down = Linear(weights / "mlp.down_proj")
        angles = torch.arange(length)[:, None, None] * torch.tensor(settings["frequencies"])
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (sum(self.heads), -1))
        query, key, value = qkv.split(self.heads, dim=2)
        query = rotate(query, self.cos, self.sin)
        key = rotate(key, self.cos, self.sin)
        x = x + self.out(attend(query, key, value, causal=True))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(functional.silu(gate) * up)


class Llama(Model):
    def __init__(self, weights: Weights, settings: Settings, *, length: int, dtype: torch.dtype) -> None:
        super().__init__()
        body = weights / "model"
        self.dtype = dtype
        self.words = Words((body / "embed_tokens").weight)
        self.blocks = nn.ModuleList(
            LlamaBlock(body / "layers" / n, settings, length=length) for n in range(settings["layers"])
        )
        self.norm = Norm(body / "norm", settings["norm_epsilon"])

    def embed(self, batch: Batch) -> Tensor:
        return self.words(batch["tokens.ids"]).to(self.dtype)

    def loss(self, x: Tensor, batch: Batch) -> Tensor:
        return self.words.loss(self.norm(x), batch["labels"])


MODELS = {"gpt2": Gpt2, "bert": Bert, "llama": Llama}
