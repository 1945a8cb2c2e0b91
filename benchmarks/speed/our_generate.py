"""meshloom's generation, from text to text."""

from protocol import PLAN, reply, turns

from meshloom.runs.use import Use

options = {"max_new_tokens": PLAN["new_tokens"], "beams": PLAN["beams"], "dtype": "float32", "devices": 1}
model = Use(PLAN["model"], options, writes=True)
# Each width of prompt is compiled before the clock starts.
written = [model.generate(prompts) for prompts in PLAN["prompts"]]
reply(proof=[each["text"] for each in written[0]])
for turn in turns():
    for step in turn:
        model.generate(PLAN["prompts"][step])
