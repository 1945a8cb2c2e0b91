"""A small step for each kind of attention. Run as a script, this compiles them for H100s into a folder."""

import contextlib
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import jax

import meshloom as ml
from meshloom.nn import log_probs
from meshloom.nn.inputs import Tokens

# No other size has the factor 5 or 3, so an array's size says which dimensions it has.
LENGTH = 640
ROWS = 3
_SMALL = {"model.embed": 64, "model.heads": 2, "model.mlp": 128, "model.vocab": 256, "model.layers": 1}
_SMALL |= {"model.positions": 1024, "optimizer.name": "sgd"}
_GROUPED = {"model.kv_heads": 1, "model.head": 32}


@dataclass(frozen=True)
class Step:
    recipe: str
    size: str
    settings: dict
    max_segments: int | None = 4
    devices: int = 1

    @property
    def config(self):
        options = {"mesh": f"fsdp={self.devices}", "batch": ROWS * self.devices, "dtype": "bfloat16"}
        recipe = getattr(ml.recipes, self.recipe)
        return recipe(size=self.size, length=LENGTH, set=_SMALL | self.settings, **options)

    def pack(self, batch):
        def is_tokens(part):
            return isinstance(part, Tokens)

        def pack(part):
            return replace(part, max_segments=self.max_segments) if is_tokens(part) else part

        return jax.tree.map(pack, batch, is_leaf=is_tokens)


STEPS = {
    "causal": Step("lm", "tiny", {"execution.remat": "dots"}, max_segments=1, devices=2),
    "grouped in a window": Step("lm", "mistral-tiny", _GROUPED | {"model.window": 128}),
    "soft cap": Step("lm", "gemma2-tiny", _GROUPED),
    "two-sided window": Step("tag", "modernbert-tiny", {"model.layers": 2, "model.window_pattern": "FS"}),
    "dropout": Step(
        "tag", "tiny", {"model.layers": 2, "model.attention_dropout": 0.1, "train.fused_dropout": True}
    ),
    "bias and cross": Step("seq2seq", "tiny", {"data.target_length": LENGTH, "model.head": 32}),
}
# All that the pins forbid: a mask, a second forward pass, and with the patch below, gathers in the loop.
FAULTY = Step(
    "lm", "tiny", {"execution.remat": "full", "execution.unroll": True}, max_segments=None, devices=2
)


def _compile_all(folder):
    from offline import compile_step

    log_probs.LOGITS_AT_ONCE = ROWS * LENGTH * 4  # For eight chunks.
    for name, step in (STEPS | {"faulty": FAULTY}).items():
        with contextlib.ExitStack() as faults:
            if step is FAULTY:
                faults.enter_context(mock.patch.object(log_probs, "_for_products", lambda table, ctx: table))
            _, program = compile_step(step.config, step.pack)
        (folder / f"{name}.hlo").write_text(program.as_text())


if __name__ == "__main__":
    _compile_all(Path(sys.argv[1]))
