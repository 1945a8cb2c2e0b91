"""meshloom's generation, from text to text."""

from protocol import PLAN, process_memory, reply, turns

from meshloom.inference.loaded_model import LoadedModel
from meshloom.mesh.devices import on_accelerator
from meshloom.planning.hardware import peak_memory

options = {"max_new_tokens": PLAN["new_tokens"], "beams": PLAN["beams"], "dtype": "float32", "devices": 1}
model = LoadedModel(PLAN["model"], options, generates=True)
# This is where it compiles, so the time counts.
reply(proof=[each["text"] for each in model.generate(PLAN["prompts"][0])], seconds=0, on_gpu=on_accelerator())
for turn in turns():
    # The second turn warms up, and so is the one to compile each width of prompt.
    stop = None if turn.start == 1 else turn.stop
    for prompts in PLAN["prompts"][turn.start : stop]:
        model.generate(prompts)
reply(peak_bytes=peak_memory() if on_accelerator() else process_memory())
