"""The `generate` of `transformers` as shipped, from text to text."""

import transformers
from protocol import PLAN, prove, turns
from torch_setup import DEVICE, ON_GPU, finish

IS_SEQ2SEQ = transformers.AutoConfig.from_pretrained(PLAN["model"]).is_encoder_decoder
class_ = transformers.AutoModelForSeq2SeqLM if IS_SEQ2SEQ else transformers.AutoModelForCausalLM
model = class_.from_pretrained(PLAN["model"]).to(DEVICE)
tokenizer = transformers.AutoTokenizer.from_pretrained(PLAN["model"], padding_side="left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
options = {
    "max_new_tokens": PLAN["new_tokens"],
    "num_beams": PLAN["beams"],
    "pad_token_id": tokenizer.pad_token_id,
}


def generate(prompts: list[str]) -> list[str]:
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
    ids = model.generate(**inputs, **options)
    if not IS_SEQ2SEQ:
        ids = ids[:, inputs["input_ids"].shape[1] :]
    return tokenizer.batch_decode(ids, skip_special_tokens=True)


prove(lambda: generate(PLAN["prompts"][0]), on_gpu=ON_GPU)
for turn in turns():
    for step in turn:
        generate(PLAN["prompts"][step])
finish()
