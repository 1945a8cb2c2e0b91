"""A LoRA run of `chat` or `dpo` on its held-out records, and in PEFT and `transformers`.

python benchmarks/chat_agreement.py RUN RECORDS.json.gz
"""

import csv
import gzip
import json
import sys
from pathlib import Path

import jax
import numpy as np
import peft
import torch
import transformers

import meshloom as ml
from meshloom.jobs.pretrained import open_pretrained
from meshloom.jobs.weights import load_model
from meshloom.mesh.layout import OneDevice
from meshloom.nn.context import Context
from meshloom.nn.embedding import vocab_logits
from meshloom.nn.inputs import Tokens


def held_out(run: Path, data: Path) -> list[dict[str, str]]:
    records = json.loads(gzip.decompress(data.read_bytes()))
    with (run / "data/held-out.csv").open() as file:
        return [records[int(line["row"])] for line in csv.DictReader(file)]


def our_logits(run: Path, ids: list[int]) -> np.ndarray:
    ctx = Context(OneDevice())
    pretrained = open_pretrained(str(run))
    model = load_model(pretrained, pretrained.model, pretrained.head, ctx.layout)

    def logits(model: object, tokens: Tokens) -> jax.Array:
        return vocab_logits(model.body(tokens, ctx), model.output_embeddings, None, ctx)[0]

    return np.asarray(jax.jit(logits)(model, Tokens.unpacked(np.array([ids]))))


def main(run: Path, data: Path) -> None:
    records = held_out(run, data)
    if "chosen" in records[0]:
        longer = [np.sign(len(each["chosen"]) - len(each["rejected"])) for each in records]
        print(f'"Prefer the longer" is right for {(np.mean(longer) + 1) / 2:.1%}, with a tie as half.')

    prompts = ["\n\n".join(filter(None, [each["instruction"], each["input"]])) for each in records]
    answers = ml.generate(run, prompts, chat=True, max_new_tokens=64, batch=len(prompts))
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "export")
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    print(
        f"{sum(each['ids'][-1] == end for each in answers)} of {len(answers)} answers end within 64 tokens."
    )
    for prompt, answer in list(zip(prompts, answers, strict=True))[:5]:
        print(f"  {prompt!r} -> {answer['text']!r}")

    turns = [{"role": "user", "content": prompts[0]}, {"role": "assistant", "content": answers[0]["text"]}]
    ids = tokenizer.apply_chat_template(turns, return_dict=False)
    ours = our_logits(run, ids)
    loaders = {"adapter": peft.AutoPeftModelForCausalLM, "export": transformers.AutoModelForCausalLM}
    for name, loader in loaders.items():
        with torch.no_grad():
            theirs = (
                loader.from_pretrained(run / name, dtype="float32")(torch.tensor([ids])).logits[0].numpy()
            )
        print(f"{name}: logits up to {np.abs(theirs).max():.0f} differ by {np.abs(theirs - ours).max():.1e}.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
