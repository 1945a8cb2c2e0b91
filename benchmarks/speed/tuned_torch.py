"""A tuned PyTorch loop: fused AdamW, batches ready on the device before the clock starts, and the losses of
tuned_losses.py. "compiled" adds torch.compile, of each layer and of the loss over a vocabulary.
"""

import ctypes

import numpy as np
import torch
from protocol import FOLDER, OPTIONS, PLAN, prove, turns
from torch_setup import ON_GPU, autocast, finish, load_model, wait
from tuned_losses import LOSSES

model = load_model()
settings = PLAN["optimizer"]
prepare, loss = LOSSES[PLAN["recipe"]]
batches = [prepare(dict(np.load(FOLDER / f"packed-{step}.npz"))) for step in range(PLAN["steps"])]
with torch.no_grad(), autocast(), torch.compiler.set_stance("force_eager"):
    prove(lambda: loss(model.eval(), batches[0]).item(), on_gpu=ON_GPU)
model.train()

groups = [
    {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": settings["weight_decay"]},
    {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=settings["lr"], eps=settings["epsilon"], fused=True)
if not ON_GPU:  # As meshloom does, it keeps freed memory: see mallopt(3), M_MMAP_MAX and M_TRIM_THRESHOLD.
    ctypes.CDLL(None).mallopt(-4, 0)
    ctypes.CDLL(None).mallopt(-1, -1)

for turn in turns():
    if turn.start == 1 and "compiled" in OPTIONS:  # The turn that warms up meets every shape, as ours does.
        for batch in batches[2:]:
            with autocast():
                total = loss(model, batch)
            total.backward()
            optimizer.zero_grad()
    for step in turn:
        with autocast():
            total = loss(model, batches[step])
        total.backward()
        # The fused update divides by this as it goes, which saves clipping its pass over the gradients.
        norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None])
        optimizer.grad_scale = (norm / settings["clip"]).clamp(min=1)
        optimizer.step()
        optimizer.zero_grad()
    wait()
finish()
