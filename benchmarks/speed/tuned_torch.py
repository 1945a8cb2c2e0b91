"""A tuned loop for pretraining: logits at masked positions only, fused AdamW, SDPA, and on request
packing and torch.compile. Its batches are ready in memory before the clock starts.
"""

import sys

import numpy as np
import torch
import transformers
from protocol import FOLDER, PLAN, reply, turns
from torch.nn import functional

PACKED, COMPILED = "packed" in sys.argv[2:], "compiled" in sys.argv[2:]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

model = transformers.BertForPreTraining.from_pretrained(FOLDER / "model", attn_implementation="sdpa").to(
    DEVICE
)


def load(step: int) -> dict[str, torch.Tensor]:
    rows = dict(np.load(FOLDER / f"{'packed' if PACKED else 'padded'}-{step}.npz"))
    longest = (rows["segments"] > 0).sum(axis=1).max()
    flat = np.arange(len(rows["tokens"]))[:, None] * longest
    batch = {name: rows[name][:, :longest] for name in ("tokens", "types", "positions", "segments")}
    batch["predict_at"] = (flat + rows["predict_at"])[rows["is_prediction"]]
    batch["targets"] = rows["targets"][rows["is_prediction"]]
    batch["starts_at"] = (flat + rows["starts_at"])[rows["is_example"]]
    batch["random_next"] = rows["random_next"][rows["is_example"]]
    return {name: torch.tensor(values).long().to(DEVICE) for name, values in batch.items()}


def loss(batch: dict[str, torch.Tensor]) -> torch.Tensor:
    bert, segments = model.bert, batch["segments"]
    x = bert.embeddings(
        input_ids=batch["tokens"], token_type_ids=batch["types"], position_ids=batch["positions"]
    )
    visible = segments[:, None, :, None] == segments[:, None, None, :]
    hidden = bert.encoder(x, attention_mask=visible).last_hidden_state.flatten(0, 1)
    words = model.cls.predictions(hidden[batch["predict_at"]])
    pairs = model.cls.seq_relationship(torch.tanh(bert.pooler.dense(hidden[batch["starts_at"]])))
    return functional.cross_entropy(words, batch["targets"]) + functional.cross_entropy(
        pairs, batch["random_next"]
    )


batches = [load(step) for step in range(PLAN["steps"])]
model.eval()
with torch.no_grad():
    first_loss = loss(batches[0]).item()
model.train()

settings = PLAN["optimizer"]
groups = [
    {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": settings["weight_decay"]},
    {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=settings["lr"], eps=settings["epsilon"], fused=True)
if COMPILED:
    # Only the sizes that vary are dynamic, and the compiler can specialise on the rest.
    for batch in batches:
        for name, values in batch.items():
            if name in ("predict_at", "targets") or (PACKED and values.ndim == 2):
                torch._dynamo.mark_dynamic(values, 0)
    loss = torch.compile(loss)
reply(proof=first_loss)

for turn in turns():
    for step in turn:
        loss(batches[step]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings["clip"], foreach=True)
        optimizer.step()
        optimizer.zero_grad()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
