"""A real Llama in meshloom and in `transformers`, in float32: logits, greedy text, perplexity and the export.

    .venv/bin/python benchmarks/llama_agreement.py wiki.test.raw.gz

It runs in the environment of `make test`, and fails if any of them disagree.
"""

import difflib
import gzip
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import meshloom as ml
from meshloom.tokenization.loading import load_tokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from logits import decoder_logits

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPTS = (
    "Hello",
    "The meaning of life is",
    "In 1843, when the first loom came to the valley, the people",
    "1, 2,",
    "def fibonacci(n):\n    if n < 2:",
)
NEW_TOKENS = 64
LOGIT_TOKENS = 400
WINDOW = 1024
PERPLEXITY_TOKENS = 16 * WINDOW
TOLERANCE = 1e-5  # Relative to the largest logit, and to the perplexity.

Tokenizer = transformers.PreTrainedTokenizerBase


def their_model(name: str, dtype: torch.dtype = torch.float32) -> transformers.PreTrainedModel:
    """Unless it is told, `transformers` computes in the stored dtype, which here is bfloat16."""
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def their_logits(model: torch.nn.Module, ids: list[int]) -> np.ndarray:
    return model(torch.tensor([ids])).logits[0].numpy()


def first_tokens(text: str, tokenizer: Tokenizer, count: int) -> str:
    _, end = tokenizer(text, return_offsets_mapping=True).offset_mapping[:count][-1]
    return text[:end]


def compare_logits(model: torch.nn.Module, ids: list[int]) -> bool:
    ours = decoder_logits(MODEL, ids)
    theirs = their_logits(model, ids)
    # Even so, `transformers` computes its norms and rotary angles in float32.
    in_float64 = their_logits(their_model(MODEL, torch.float64), ids)
    largest = np.abs(theirs).max()
    difference = np.abs(ours - theirs).max()
    print(
        f"Logits of up to {largest:.0f}, on {len(ids)} tokens: ours less theirs {difference:.1e}, "
        f"theirs less float64 {np.abs(theirs - in_float64).max():.1e}, "
        f"ours less float64 {np.abs(ours - in_float64).max():.1e}."
    )
    return difference <= TOLERANCE * largest


def compare_generation(model: transformers.PreTrainedModel, tokenizer: Tokenizer) -> bool:
    """Ours are generated in one batch, and theirs one by one, with no padding."""
    generated = ml.generate(MODEL, PROMPTS, max_new_tokens=NEW_TOKENS, batch=len(PROMPTS), dtype="float32")
    prompt_lengths = []
    same = 0
    for prompt, ours in zip(PROMPTS, generated, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        length = inputs.input_ids.shape[1]
        theirs = model.generate(
            **inputs, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=tokenizer.eos_token_id
        )
        same += theirs[0, length:].tolist() == ours["ids"]
        prompt_lengths.append(length)
    print(
        f"{same} of {len(PROMPTS)} prompts in one batch get the same greedy tokens. The prompts have "
        f"{prompt_lengths} tokens, and are continued by {[len(each['ids']) for each in generated]}."
    )
    return same == len(PROMPTS)


def compare_perplexity(model: torch.nn.Module, tokenizer: Tokenizer, text: str) -> bool:
    """Each side tokenises the text itself. Windows do not overlap, and none predicts its own first token."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "text.txt")
        file.write_text(text, encoding="utf-8")
        ours = ml.evaluate(MODEL, file, length=WINDOW, dtype="float32")
    total = 0.0
    predictions = 0
    for window in torch.tensor(tokenizer(text).input_ids).split(WINDOW):
        # PyTorch's cross-entropy in float32 would itself move the perplexity by nearly the tolerance.
        logits = model(window[None]).logits[0].double()
        total += torch.nn.functional.cross_entropy(logits[:-1], window[1:], reduction="sum").item()
        predictions += len(window) - 1
    theirs = math.exp(total / predictions)
    print(
        f"Perplexity in windows of {WINDOW:,}: ours {ours['perplexity']:.6f} over {ours['predictions']:,} "
        f"predictions, theirs {theirs:.6f} over {predictions:,}."
    )
    return ours["predictions"] == predictions and math.isclose(ours["perplexity"], theirs, rel_tol=TOLERANCE)


def compare_ids(tokenizer: Tokenizer, text: str) -> bool:
    (ours,) = load_tokenizer(MODEL).encode([text])
    theirs = tokenizer(text).input_ids
    verdict = "equal" if ours == theirs else "NOT equal"
    print(f"The ids of the scored text are {verdict}: ours are {len(ours):,}, and theirs {len(theirs):,}.")
    return ours == theirs


def report_tokenizers(tokenizer: Tokenizer, text: str) -> None:
    """meshloom follows tokenizer.json. `transformers` builds a pre-tokenizer anew from `tokenizer_class`."""
    our_tokenizer = load_tokenizer(MODEL)
    print(f"Pre-tokenizer, ours: {our_tokenizer.backend.pre_tokenizer}")
    print(f"Pre-tokenizer, their {type(tokenizer).__name__}: {tokenizer.backend_tokenizer.pre_tokenizer}")
    lines = text.splitlines()
    pairs = zip(our_tokenizer.encode(lines), tokenizer(lines).input_ids, strict=True)
    differing = {number: (ours, theirs) for number, (ours, theirs) in enumerate(pairs, 1) if ours != theirs}
    print(f"In the whole file, {len(differing)} of {len(lines):,} lines get different ids.")
    for number, (ours, theirs) in list(differing.items())[:5]:
        matcher = difflib.SequenceMatcher(a=ours, b=theirs, autojunk=False)
        _, start, stop, their_start, their_stop = next(op for op in matcher.get_opcodes() if op[0] != "equal")
        our_tokens = tokenizer.convert_ids_to_tokens(ours[start:stop])
        their_tokens = tokenizer.convert_ids_to_tokens(theirs[their_start:their_stop])
        piece = tokenizer.decode(ours[start:stop])
        print(f"    line {number}, at {piece!r}: ours {our_tokens}, theirs {their_tokens}")


def compare_export(model: torch.nn.Module, ids: list[int], text: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        ml.export(MODEL, folder)
        exported, loading = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, output_loading_info=True
        )
        exported_ids = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
        weights = model.state_dict()
        same_weights = all(torch.equal(value, weights[key]) for key, value in exported.state_dict().items())
        theirs = their_logits(model, ids)
        difference = np.abs(their_logits(exported, ids) - theirs).max()
    same_ids = [exported_ids] == load_tokenizer(MODEL).encode([text])
    print(
        f"The export loads with {len(loading['missing_keys'])} missing and {len(loading['unexpected_keys'])} "
        f"unexpected keys. Its weights are {'equal' if same_weights else 'NOT equal'}, and its logits differ "
        f"by {difference:.1e}. Its tokenizer gives {'our' if same_ids else 'OTHER'} ids for the whole file."
    )
    # Not to the bit: PyTorch's sums depend on how the weights are aligned in their file.
    same_logits = difference <= TOLERANCE * np.abs(theirs).max()
    return not any(loading.values()) and same_weights and same_logits and same_ids


@torch.no_grad()
def main(path: Path) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    content = path.read_bytes()
    text = (gzip.decompress(content) if path.suffix == ".gz" else content).decode()
    model = their_model(MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(text).input_ids[:LOGIT_TOKENS]
    scored = first_tokens(text, tokenizer, PERPLEXITY_TOKENS)

    print(f"{MODEL}, against `transformers` {transformers.__version__}.")
    agreements = {
        "logits": compare_logits(model, ids),
        "greedy tokens": compare_generation(model, tokenizer),
        "perplexity": compare_perplexity(model, tokenizer, scored),
        "token ids": compare_ids(tokenizer, scored),
        "export": compare_export(model, ids, text),
    }
    report_tokenizers(tokenizer, text)
    disagreeing = [name for name, agrees in agreements.items() if not agrees]
    if disagreeing:
        raise SystemExit(f"These disagree: {', '.join(disagreeing)}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
