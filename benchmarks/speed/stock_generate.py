"""The `generate` of `transformers` as shipped, from text to text."""

import torch
import transformers
from protocol import PLAN, reply, turns

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
model = transformers.AutoModelForCausalLM.from_pretrained(PLAN["model"]).to(DEVICE)
tokenizer = transformers.AutoTokenizer.from_pretrained(PLAN["model"], padding_side="left")
tokenizer.pad_token = tokenizer.eos_token


def generate(prompts: list[str]) -> list[str]:
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
    ids = model.generate(**inputs, max_new_tokens=PLAN["new_tokens"], pad_token_id=tokenizer.eos_token_id)
    return tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


reply(proof=generate(PLAN["prompts"][0]))
for turn in turns():
    for step in turn:
        generate(PLAN["prompts"][step])
