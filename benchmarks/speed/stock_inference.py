"""`generate`, the pipeline and sentence-transformers as shipped, from texts to results."""

from collections.abc import Callable
from typing import Any

import transformers
from protocol import PLAN, prove, turns
from torch_setup import DEVICE, ON_GPU, finish

Work = Callable[[list[str]], Any]
BATCH = 32


def generate() -> Work:
    is_seq2seq = transformers.AutoConfig.from_pretrained(PLAN["model"]).is_encoder_decoder
    class_ = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    model = class_.from_pretrained(PLAN["model"], dtype="float32").to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(PLAN["model"], padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {
        "max_new_tokens": PLAN["options"]["max_new_tokens"],
        "num_beams": PLAN["options"]["beams"],
        "pad_token_id": tokenizer.pad_token_id,
    }

    def continuations(prompts: list[str]) -> list[str]:
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
        ids = model.generate(**inputs, **options)
        if not is_seq2seq:
            ids = ids[:, inputs["input_ids"].shape[1] :]
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    return continuations


def predict() -> Work:
    pipeline = transformers.pipeline("text-classification", PLAN["model"], device=DEVICE)

    def labels(texts: list[str]) -> list[str]:
        by_length = sorted(texts, key=len)
        found = dict(zip(by_length, pipeline(by_length, batch_size=BATCH), strict=True))
        return [found[text]["label"] for text in texts]

    return labels


def embed() -> Work:
    from sentence_transformers import SentenceTransformer  # Or it would count in the others' memory.

    model = SentenceTransformer(PLAN["model"], device=DEVICE)

    def similarity(texts: list[str]) -> float:
        vectors = model.encode(texts, batch_size=BATCH)  # It sorts them by itself.
        return float((vectors @ vectors[0]).sum())

    return similarity


work = {"generate": generate, "predict": predict, "embed": embed}[PLAN["task"]]()
prove(lambda: work(PLAN["texts"][0]), on_gpu=ON_GPU)
for turn in turns():
    for step in turn:
        work(PLAN["texts"][step])
finish()
