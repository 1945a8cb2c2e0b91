"""`meshloom train RECIPE --help`: that recipe's data, its columns, and the defaults that it really has."""

import inspect
import json
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from meshloom import settings
from meshloom.cli.job_flags import all_recipes
from meshloom.config.run_config import RunConfig
from meshloom.models.config import Head
from meshloom.notices import held_notices
from meshloom.pretrained.configs import to_json
from meshloom.recipes.options import KEYS
from meshloom.tasks.registry import TASKS


class Guide(NamedTuple):
    data: str
    example: str


_RUNNING_TEXT = "Running text: plain text, or JSON Lines or a table with a document in each record."
GUIDES = {
    "classify": Guide(
        "A table with a text and its label: a class, several classes (a list, a,b in one cell, or a column "
        "of 0 and 1 for each), or numbers. Pairs of texts go by names such as sentence1 and sentence2, or "
        "by --set data.text_field=A --set data.pair_field=B.",
        "--init distilbert/distilbert-base-uncased --data reviews.csv --eval-fraction 0.1",
    ),
    "tag": Guide(
        "CoNLL, or a table with a list of words and a list of tags, or a text with spans of characters, as "
        "doccano, Prodigy and Label Studio write them.",
        "--init google-bert/bert-base-cased --data spans.jsonl --eval-fraction 0.1",
    ),
    "qa": Guide(
        "SQuAD's JSON, or a table with a question, its context and its answers, and perhaps answer_start.",
        "--init distilbert/distilbert-base-uncased --data train.json --eval-data dev.json",
    ),
    "lm": Guide(
        f"{_RUNNING_TEXT} Or a table of prompts and completions, of which only the completions carry loss.",
        "--init HuggingFaceTB/SmolLM2-135M --data corpus.txt --eval-fraction 0.01",
    ),
    "chat": Guide(
        "Conversations as messages or in ShareGPT's form, Alpaca's instructions, or prompts with "
        "completions. The assistant's turns carry loss.",
        "--init HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora 16 --eval-fraction 0.1",
    ),
    "dpo": Guide(
        "A prompt with a chosen and a rejected answer, each a text or a list of messages.",
        "--init HuggingFaceTB/SmolLM2-135M-Instruct --data pairs.jsonl --lora 16 --eval-fraction 0.1",
    ),
    "rag": Guide(
        "A table of questions with their answers, and an --index of passages from `meshloom index`.",
        "--init distilbert/distilgpt2 --data questions.jsonl --index index --eval-fraction 0.1",
    ),
    "embed": Guide(
        "A table of queries, each with a positive and perhaps hard negatives (negative, negative_1 and so "
        "on, or a list); pairs of texts with a score; or BEIR's qrels/train.tsv, below its corpus and "
        "queries. With --index, hard negatives are mined from that.",
        "--init sentence-transformers/all-MiniLM-L6-v2 --data pairs.jsonl --eval-fraction 0.1",
    ),
    "rerank": Guide(
        "A table of queries and documents with labels, or with positives and negatives; or BEIR's "
        "qrels/train.tsv, below its corpus and queries. With --index, hard negatives are mined from that.",
        "--init cross-encoder/ms-marco-MiniLM-L6-v2 --data judged.csv --eval-fraction 0.1",
    ),
    "translate": Guide(
        "A sentence on each line of --data and of --target-data, WMT's SGML, or a table of pairs.",
        "--size small --data train.de --target-data train.en --eval-fraction 0.02",
    ),
    "seq2seq": Guide(
        "A table of inputs and targets. --set 'task.template={a} {b}' makes an input of several columns.",
        "--init google-t5/t5-small --data pairs.csv --set 'task.prefix=summarize: ' --eval-fraction 0.1",
    ),
    "bert-pretrain": Guide(f"{_RUNNING_TEXT} Or BERT's TFRecords.", "--size tiny --data corpus/"),
    "t5-pretrain": Guide(_RUNNING_TEXT, "--size tiny --data corpus/"),
    "toy": Guide("None. It makes its own.", "--mesh data=2"),
}
_FLAGS = (
    "length",
    "target_length",
    "batch",
    "batch_tokens",
    "epochs",
    "steps",
    "lr",
    "optimizer",
    "eval_every",
)


def recipe_help(name: str) -> str:
    with held_notices():  # Or each recipe would warn that it has no model or data.
        return "\n".join(_lines(name))


def _lines(name: str) -> Iterator[str]:
    recipe = all_recipes()[name]
    guide = GUIDES[name]
    configs = {"from scratch": recipe()}
    scratch = configs["from scratch"]
    yield f"usage: meshloom train {name} [OPTIONS]\n\n{inspect.getdoc(recipe)}\n"
    yield f"example:\n  meshloom train {name} {guide.example}\n"
    yield f"data:\n{_wrapped(guide.data)}\n"
    if not scratch.is_own:
        configs = {"with --init": _with_init(recipe, scratch), **configs}
        yield "columns, in any letter case:"
        for column in TASKS[name].features.usual_columns(scratch.data):
            yield _wrapped(
                f"{column.role}: {', '.join(column.usual)}; or --set {column.setting}=NAME", more=4
            )
        yield ""
    values = [settings.keys(config) for config in configs.values()]
    yield f"{'defaults:':<30}" + "".join(f"{title:<20}" for title in configs).rstrip()
    flags = {f"--{flag.replace('_', '-')}": KEYS[flag] for flag in _FLAGS}
    own = {f"--set {key}": key for key in values[0] if key.startswith("task.")}
    for shown, key in (flags | own).items():
        if key in own.values() or any(each[key] is not None for each in values):
            yield f"  {shown:<27} " + "".join(f"{_spelt(each[key]):<19} " for each in values).rstrip()
    yield "\n`meshloom train --help` has the options of all recipes, and docs/settings.md every setting."


def _with_init(recipe: Any, scratch: RunConfig) -> RunConfig:
    """Only the model's config.json is read, so the recipe's own model can stand for any."""
    model = settings.override(scratch.model, {"vocab": 100})
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(to_json(model, Head(TASKS[scratch.recipe].head))))
        return recipe(init=folder)


def _spelt(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "none"
    if isinstance(value, str):
        return value if value.isalnum() else repr(value)
    return str(value).lower()


def _wrapped(text: str, *, more: int = 2) -> str:
    return textwrap.fill(text, 100, initial_indent="  ", subsequent_indent=" " * more, break_on_hyphens=False)
