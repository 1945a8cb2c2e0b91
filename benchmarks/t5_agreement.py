"""Real T5 models in meshloom and in `transformers`: logits, exports, old layouts, generated text and BLEU.

It runs in the environment of `make test`, and takes the paths of newstest2014's English and German files.
With a Python that has the tf extra as a third argument, it also checks Mesh TensorFlow's layout.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import sacrebleu
import torch
import transformers

import meshloom as ml

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import old_layouts
from logits import pair_logits

MODELS = ("google-t5/t5-small", "google/flan-t5-small")
SOURCES = Path(sys.argv[1]).read_text().splitlines()[:300]
TARGETS = Path(sys.argv[2]).read_text().splitlines()[:300]
PROMPTS = [f"translate English to German: {source}" for source in SOURCES]
MAX_NEW_TOKENS = 128


def compare_logits(name: str, model: torch.nn.Module, folder: Path) -> None:
    def logits(model: torch.nn.Module, tokenizer_name: str | Path) -> np.ndarray:
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
        return model(**tokenizer(PROMPTS[1], text_target=TARGETS[1], return_tensors="pt")).logits[0].numpy()

    pair = transformers.AutoTokenizer.from_pretrained(name)(PROMPTS[1], text_target=TARGETS[1])
    ours = pair_logits(name, pair.input_ids, pair.labels)
    theirs = logits(model, name)
    ml.export(name, folder / "export")
    exported = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder / "export")
    gaps = {"ours": ours - theirs, "the export": logits(exported, folder / "export") - theirs}
    exact = logits(exported.double(), name)
    gaps |= {"ours less float64": ours - exact, "theirs less float64": theirs - exact}
    old = old_layouts.write_t5x(model, folder / "t5x")
    gaps["T5X less ours"] = pair_logits(old, pair.input_ids, pair.labels) - ours
    for python in sys.argv[3:]:
        old = old_layouts.through_mesh_tensorflow(model, folder / "mesh", python)
        gaps["Mesh TensorFlow less ours"] = pair_logits(old, pair.input_ids, pair.labels) - ours
    listed = ", ".join(f"{what} {np.abs(gap).max():.1e}" for what, gap in gaps.items())
    print(f"{name}: logits of up to {np.abs(theirs).max():.0f} differ by: {listed}.", flush=True)


def compare_text(name: str, model: torch.nn.Module, *, beams: int, count: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs = {}
    order = sorted(range(count), key=lambda n: len(PROMPTS[n]))
    for start in range(0, count, 10):
        batch = order[start : start + 10]
        inputs = tokenizer([PROMPTS[n] for n in batch], padding=True, return_tensors="pt")
        ids = model.generate(**inputs, num_beams=beams, max_new_tokens=MAX_NEW_TOKENS)
        theirs |= zip(batch, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True)
    generated = ml.generate(name, PROMPTS[:count], beams=beams, max_new_tokens=MAX_NEW_TOKENS, batch=20)
    ours = [each["text"] for each in generated]
    same = sum(text == theirs[n] for n, text in enumerate(ours))
    bleus = [
        sacrebleu.corpus_bleu([texts[n] for n in range(count)], [TARGETS[:count]]).score
        for texts in (ours, theirs)
    ]
    print(
        f"{name}, {beams} beams: {same} of {count} alike. BLEU {bleus[0]:.2f}, and theirs {bleus[1]:.2f}.",
        flush=True,
    )


transformers.logging.set_verbosity_error()
with torch.no_grad():
    for name, count in zip(MODELS, (300, 100), strict=True):
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
        with tempfile.TemporaryDirectory() as folder:
            compare_logits(name, model, Path(folder))
        compare_text(name, model, beams=1, count=100)
        compare_text(name, model, beams=4, count=count)
