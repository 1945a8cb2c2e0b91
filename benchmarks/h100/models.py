"""Compiles training steps for H100s, and estimates their speed from the programs. Nothing is measured."""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

import hlo
import numpy as np
from estimate import Timeline
from offline import compile_step
from report import Estimate, footprint, largest_operations, table

import meshloom as ml
from meshloom.config.run_config import RunConfig
from meshloom.tasks.registry import TASKS

# With the rows that each device gets.
MODELS: dict[str, tuple[Any, dict[str, Any], int]] = {
    "gpt2": (ml.recipes.lm, {"size": "small", "length": 1024}, 32),
    "bert-large": (ml.recipes.bert_pretrain, {"size": "large", "length": 512}, 64),
    "llama-1b": (ml.recipes.lm, {"size": "llama-1b", "length": 2048}, 8),
    "llama-8b-lora": (ml.recipes.chat, {"size": "llama-8b", "length": 4096, "lora": 16}, 1),
    "qwen3-30b-a3b": (ml.recipes.lm, {"size": "qwen3_moe-30b-a3b", "length": 4096}, 8),
}
SPARSE = ("qwen3-30b-a3b",)  # The loops over their experts have no fixed length, and so no estimate of time.
MESHES = ("data=1", "fsdp=8")


def configure(model: str, mesh: str, settings: dict[str, Any]) -> RunConfig:
    recipe, options, rows = MODELS[model]
    batch = rows * ml.Layout(mesh).size
    return recipe(**options, batch=batch, mesh=mesh, dtype="bfloat16", set=settings)


def estimate(config: RunConfig, *, save: Path | None) -> Estimate:
    step, program = compile_step(config)
    text = program.as_text()
    if save:
        save.parent.mkdir(parents=True, exist_ok=True)
        save.write_text(text)
    devices = step.layout.size
    timeline = Timeline(devices)
    timeline.run(hlo.parse(text))

    batch = step.usual_batches()[0].arrays
    tokens = np.size(batch.tokens.ids)
    counts = {"examples": step.rows, "tokens": tokens, "predictions": np.size(batch.labels)}
    flops = TASKS[config.recipe].objective(step.config.task, step.config.model).flops(counts)
    if config.lora.rank:  # A third of the usual count is for the weights' gradients.
        flops *= 2 / 3
    memory = program.memory_analysis()
    held = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    return Estimate(timeline, flops / devices, tokens // devices, held)


def planned(config: RunConfig) -> str:
    layouts = ml.plan(config, "h100")["layouts"]
    if not layouts:
        return "`plan` says that it does not fit."
    memory, sent = (layouts[0][key] / 1e9 for key in ("peak_bytes_per_device", "communication_bytes"))
    return f"`plan` says {memory:.1f} GB held, and {sent:.1f} GB in collectives."


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/h100", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[x for x in MODELS if x not in SPARSE])
    parser.add_argument(
        "--footprint", action="store_true", help="memory and collectives, beside `plan`'s, on any mesh"
    )
    parser.add_argument("--meshes", nargs="+", default=MESHES, help="each with one axis")
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a quick round")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=JSON", help="further settings")
    parser.add_argument("--top", type=int, default=12, help="how many of the largest operations to list")
    parser.add_argument("--save", type=Path, metavar="DIR", help="keep the compiled programs' text")
    arguments = parser.parse_args()
    settings = {key: json.loads(value) for key, value in (each.split("=", 1) for each in arguments.set)}
    if arguments.layers:
        settings["model.layers"] = arguments.layers

    if arguments.footprint:
        for model, mesh in itertools.product(arguments.models, arguments.meshes):
            config = configure(model, mesh, settings)
            print(f"{model} on {mesh}, compiled and not run.\n{footprint(*compile_step(config))}", flush=True)
            print(planned(config), end="\n\n")
        return
    if sparse := set(arguments.models) & set(SPARSE):
        parser.error(f"{min(sparse)} has experts, whose time cannot be estimated. Add --footprint.")

    estimates = {}
    for model in arguments.models:
        for mesh in arguments.meshes:
            save = arguments.save and arguments.save / f"{model}-{mesh}.hlo"
            found = estimate(configure(model, mesh, settings), save=save)
            estimates[model, mesh] = found
            print(f"{model} on {mesh}: an estimated {found.mfu:.1%} MFU. The largest operations:")
            print(largest_operations(found.timeline, arguments.top), end="\n\n", flush=True)
    print("Estimates for each H100, from the compiled programs. The kinds of work are in milliseconds.\n")
    print(table(estimates))


if __name__ == "__main__":
    main()
