"""meshloom generating, predicting or embedding, from texts to results."""

import json
from collections.abc import Callable
from typing import Any

from breakdown import breakdown_of_call
from protocol import FOLDER, PLAN, process_memory, reply, turns

from meshloom import Layout
from meshloom.inference.loaded_model import LoadedModel
from meshloom.mesh.devices import on_accelerator
from meshloom.planning.hardware import peak_memory
from meshloom.retrieve.encoder import Encoder

Work = Callable[[list[str]], Any]
OPTIONS = {"dtype": "float32", "devices": 1}


def generate() -> Work:
    model = LoadedModel(PLAN["model"], OPTIONS | PLAN["options"], generates=True)
    return lambda texts: [each["text"] for each in model.generate(texts)]


def predict() -> Work:
    model = LoadedModel(PLAN["model"], OPTIONS, generates=True)
    file = FOLDER / "texts.jsonl"

    def labels(texts: list[str]) -> list[str]:
        file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return [each["prediction"] for each in model.predict(file)]

    return labels


def embed() -> Work:
    encoder = Encoder(PLAN["model"], "passage", {}, layout=Layout(devices=1), cache=FOLDER)

    def similarity(texts: list[str]) -> float:
        vectors = encoder.packed(texts)
        return float((vectors @ vectors[0]).sum())

    return similarity


work = {"generate": generate, "predict": predict, "embed": embed}[PLAN["task"]]()
# This is where it compiles, so the time counts.
reply(proof=work(PLAN["texts"][0]), seconds=0, on_gpu=on_accelerator())
for turn in turns():
    # The second turn warms up, and so is the one to compile each shape.
    stop = None if turn.start == 1 else turn.stop
    for texts in PLAN["texts"][turn.start : stop]:
        work(texts)
peak_bytes = peak_memory() if on_accelerator() else process_memory()
reply(peak_bytes=peak_bytes, profile=breakdown_of_call(work, PLAN["texts"][-1]) if PLAN["profiled"] else {})
