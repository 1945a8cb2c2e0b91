"""Real hub models in meshloom and in `transformers`: logits, exports, entity tags and greedy text.

It runs in the environment of `make test`, and takes the path of CoNLL-2003's test file.
With `--logits MODEL...` in its place, it compares only those models' logits and exports.
"""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import seqeval.metrics
import torch
import transformers

import meshloom as ml
from meshloom.data.table import Table
from meshloom.models.config import Model
from meshloom.models.decoder import CausalLM
from meshloom.models.heads import MaskedLM
from meshloom.nn.embedding import vocab_logits
from meshloom.nn.inputs import Tokens
from meshloom.readers.config import ReaderConfig

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from logits import CTX, head_logits, load_model

MODELS = (
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilbert-base-uncased",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "distilbert/distilbert-base-cased-distilled-squad",
    "dslim/bert-base-NER",
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "answerdotai/ModernBERT-base",
    "albert/albert-base-v2",
    "facebook/bart-large-mnli",
    "facebook/bart-large-cnn",
)
PAIR = (
    "Who wove the first cloth in Zürich?",
    "Nobody knows, but Ada Weber's loom of 1843 still stands there.",
)
LONGER_THAN_A_WINDOW = (
    "A loom holds one set of threads, the warp, under tension, while the weaver passes another, the weft, "
    "across them. The oldest looms were pegged out on the ground or hung from a beam with weights of clay. "
    "Treadles came much later, and freed both hands for the shuttle. In the eighteenth century a cord and "
    "two boxes let one person throw it across a cloth far wider than their arms could reach, and soon the "
    "spinners could not keep up. Water wheels and then steam engines took over the work, and whole valleys "
    "filled with mills. Patterned silk still needed a child to lift the right threads for every row, until "
    "a chain of punched cards did that instead. Those cards later gave engineers the idea of storing "
    "numbers and instructions in the same way. Today a jet of air carries the weft, "
    "a thousand times a minute."
)
PROMPTS = (
    "Hello",
    "The meaning of life is",
    "In 1843, when the first loom came to the valley, the people",
    "1, 2,",
)


@jax.jit
def forward(model: Model, tokens: Tokens) -> jax.Array:
    if isinstance(model, MaskedLM):
        return model.word_logits(model.encoder(tokens, CTX), CTX)
    if isinstance(model, CausalLM):
        return vocab_logits(model.body(tokens, CTX), model.output_embeddings, None, CTX)
    logits = model(tokens, CTX)
    return logits if model.pooler is None else logits[:, 0]  # A text's class is read at [CLS].


def our_logits(name: str, inputs: transformers.BatchEncoding) -> np.ndarray:
    if transformers.AutoConfig.from_pretrained(name).is_encoder_decoder:
        return head_logits(name, inputs["input_ids"][0].tolist())[None]
    tokens = Tokens.unpacked(inputs["input_ids"].numpy())
    if "token_type_ids" in inputs:
        tokens = replace(tokens, type_ids=inputs["token_type_ids"].numpy())
    return np.asarray(forward(load_model(name), tokens))


def their_logits(model: torch.nn.Module, inputs: transformers.BatchEncoding) -> np.ndarray:
    output = model(**inputs)
    return (torch.stack(output[:2], -1) if "start_logits" in output else output[0]).numpy()


def compare_logits(names: Sequence[str] = MODELS) -> None:
    print("| model | largest logit | ours less theirs | theirs less float64 | ours less float64 |")
    print("| --- | --- | --- | --- | --- |")
    for name in names:
        model_type = transformers.AutoConfig.from_pretrained(name).model_type
        pair = (PAIR[0], LONGER_THAN_A_WINDOW) if model_type == "modernbert" else PAIR
        types = {"return_token_type_ids": True} if model_type == "albert" else {}  # Version 5 omits them.
        inputs = transformers.AutoTokenizer.from_pretrained(name)(*pair, return_tensors="pt", **types)
        with tempfile.TemporaryDirectory() as folder:
            ml.export(name, folder)
            class_ = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
            exported, loading = class_.from_pretrained(folder, output_loading_info=True)
            again = transformers.AutoTokenizer.from_pretrained(folder)(*pair, return_tensors="pt")
            original = class_.from_pretrained(name)
            theirs = their_logits(original, inputs)
            weights = original.state_dict()
            kept = exported.state_dict()
            kept.pop("predictions.bias", None)  # albert-base-v2 has one that `transformers` never uses.
            same = all(torch.equal(value, weights[key]) for key, value in kept.items())
            # Not to the bit: PyTorch's sums depend on how the weights are aligned in their file.
            alike = np.allclose(their_logits(exported, again), theirs, rtol=0, atol=1e-5)
            if any(loading.values()) or not (same and alike):
                raise SystemExit(f"The export of {name} differs: {loading}")
        ours = our_logits(name, inputs)
        exact = their_logits(original.double(), inputs)
        gaps = " | ".join(f"{np.abs(gap).max():.1e}" for gap in (ours - theirs, theirs - exact, ours - exact))
        print(f"| {name} | {np.abs(theirs).max():.0f} | {gaps} |", flush=True)


def compare_tags(file: Path, name: str = "dslim/bert-base-NER") -> None:
    model = transformers.AutoModelForTokenClassification.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = Table.read([str(file)], ReaderConfig())
    order = sorted(range(len(rows)), key=lambda n: len(rows[n].fields["tokens"]))
    theirs = {}
    for start in range(0, len(order), 32):
        batch = {n: rows[n].fields["tokens"] for n in order[start : start + 32]}
        inputs = tokenizer(list(batch.values()), is_split_into_words=True, padding=True, return_tensors="pt")
        best = model(**inputs).logits.argmax(-1).tolist()
        for row, (n, words) in enumerate(batch.items()):
            firsts = map(inputs.word_ids(row).index, range(len(words)))
            theirs[n] = [model.config.id2label[best[row][index]] for index in firsts]
    ours = [each["prediction"] for each in ml.predict(name, file)]
    f1 = seqeval.metrics.f1_score([row.fields["tags"] for row in rows], [theirs[n] for n in range(len(rows))])
    same = sum(tags == theirs[n] for n, tags in enumerate(ours))
    print(
        f"{same} of {len(rows)} sentences are tagged alike. seqeval gives `transformers` an F1 of {f1:.6f}."
    )


def compare_text(name: str = "openai-community/gpt2") -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    same = 0
    for prompt, ours in zip(PROMPTS, ml.generate(name, PROMPTS), strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        theirs = model.generate(**inputs, max_new_tokens=64, pad_token_id=tokenizer.eos_token_id)
        same += theirs[0, inputs["input_ids"].shape[1] :].tolist() == ours["ids"]
    print(f"{same} of {len(PROMPTS)} prompts in one batch get the same 64 greedy tokens.")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    with torch.no_grad():
        if sys.argv[1] == "--logits":
            compare_logits(sys.argv[2:])
        else:
            compare_logits()
            compare_text()
            compare_tags(Path(sys.argv[1]))
