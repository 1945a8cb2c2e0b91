"""What `transformers` makes of model folders. As a script, it can run under another version of that.

python observe_folders.py RESULT_JSON FOLDER...
"""

import json
import sys
import traceback
from pathlib import Path

import torch
import transformers

TEXT = "w1 w2 W3, w4 w1 w1 w5 w6 w7 w8 w9 w2"
CHAT = [{"role": "user", "content": "w2"}]


def observe(folder):
    (class_name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    model, loading = getattr(transformers, class_name).from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32, attn_implementation="eager"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(TEXT, return_tensors="pt")
    targets = {"decoder_input_ids": inputs["input_ids"]} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        outputs = model.eval()(**inputs, **targets)[0]
    seen = {
        "faults": sorted(str(each) for faults in loading.values() for each in faults),
        "ids": inputs["input_ids"].tolist(),
        "outputs": outputs.tolist(),
        "chat": tokenizer.chat_template and tokenizer.apply_chat_template(CHAT, tokenize=False),
    }
    if model.can_generate():
        seen["generated"] = model.generate(**inputs).tolist()
    return seen


def main(result, *folders):
    found = {"version": transformers.__version__}
    for folder in folders:
        try:
            found[folder] = observe(folder)
        except Exception:
            found[folder] = {"faults": [traceback.format_exc()]}
    Path(result).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
