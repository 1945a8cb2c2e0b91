"""Ragged data for each recipe that has a head, over the words of `helpers.VOCAB`, and its tiny config."""

import functools
import json

import jax
from helpers import SMALL, VOCAB, WORDS, write_corpus

import meshloom as ml
from meshloom.models.config import Head
from meshloom.models.families.bert import BertConfig
from meshloom.pretrained.export import write_folder
from meshloom.tokenization import wordpiece
from meshloom.tokenization.tokenizer import Tokenizer

RECORDS = 41
# The name of each case, with its recipe and file.
CASES = {
    "classify": ("classify", "pairs.csv"),
    "regression": ("classify", "scores.tsv"),
    "qa": ("qa", "squad.json"),
    "tag": ("tag", "tags.conll"),
    "lm": ("lm", "text.txt"),
    "completions": ("lm", "prompts.jsonl"),
    "translate": ("translate", "pairs.tsv"),
    "spans": ("t5_pretrain", "text.txt"),
    "seq2seq": ("seq2seq", "prompts.jsonl"),
    "rag": ("rag", "questions.jsonl"),
    "chat": ("chat", "chats.jsonl"),
    "dpo": ("dpo", "preferences.jsonl"),
    "embed": ("embed", "triplets.jsonl"),
    "cosent": ("embed", "similar.csv"),
    "rerank": ("rerank", "judged.csv"),
    "listwise": ("rerank", "triplets.jsonl"),
}
# The coefficients are large, so that a fault in the routers' losses shows in every gradient.
EXPERTS = {
    "model.architecture": "llama",
    "model.experts": 4,
    "model.active_experts": 2,
    "model.balance_loss": 1.0,
    "model.router_z_loss": 0.1,
}


def words(seed, count):
    return [
        WORDS[(seed * 31 + n * n * 7) % 113] + ["", "", "a", "", "bc"][(seed + n) % 5] for n in range(count)
    ]


def text(seed, most):
    return " ".join(words(seed, 1 + seed * 7 % most))


def write_labelled(folder):
    write_corpus(folder)
    numbers = range(RECORDS)
    labels = ["no", "yes", "maybe"]
    rows = [f"{text(n, 22)},{text(n + 50, 9)},{labels[n * n % 7 % 3]}" for n in numbers]
    (folder / "pairs.csv").write_text("\n".join(["premise,hypothesis,label", *rows]) + "\n")
    rows = [f"{text(n, 12)}\t{n * n % 11 / 4}" for n in numbers]
    (folder / "scores.tsv").write_text("\n".join(["text\tscore", *rows]) + "\n")

    def paragraph(n):
        context = words(n, 2 + n * 5 % 37)
        first = n * 3 % len(context)
        start = len(" ".join([*context[:first], ""]))
        answers = [{"text": " ".join(context[first : first + 2]), "answer_start": start}] * (n % 4 > 0)
        question = {"id": f"q{n}", "question": text(n + 9, 3), "answers": answers}
        return {"context": " ".join(context), "qas": [question]}

    (folder / "squad.json").write_text(json.dumps({"data": [{"paragraphs": list(map(paragraph, numbers))}]}))

    def sentence(n):
        tags = ["O", "B-PER", "I-PER", "O", "B-LOC", "B-PER", "O"] * 9
        return "".join(
            f"{word} {tag}\n" for word, tag in zip(text(n, 29).split(), tags[n % 2 :], strict=False)
        )

    (folder / "tags.conll").write_text("\n".join(map(sentence, numbers)))
    records = [{"prompt": text(n, 5), "completion": " " + text(n + 3, 4)} for n in numbers]
    write_lines(folder / "prompts.jsonl", records)
    (folder / "pairs.tsv").write_text("".join(f"{text(n + 1, 14)}.\t{text(n * 3, 9)}\n" for n in numbers))
    write_lines(
        folder / "passages.jsonl", [{"id": f"p{n}", "text": text(n + 2, 3 + n % 5)} for n in range(30)]
    )
    questions = [
        {"id": f"q{n}", "question": text(n, 3), "answer": text(n + 3, 4), "passage_id": f"p{n % 30}"}
        for n in numbers
    ]
    write_lines(folder / "questions.jsonl", questions)

    def turns(n, roles):
        return [{"role": role, "content": text(n + 5 * k, 2 + k)} for k, role in enumerate(roles)]

    chats = [turns(n, ["system"] * (n % 5 == 0) + ["user", "assistant"] * (1 + n % 2)) for n in numbers]
    write_lines(folder / "chats.jsonl", [{"messages": messages} for messages in chats])
    rejected = [[{"role": "assistant", "content": "no " + text(n + 1, 6)}] for n in numbers]
    pairs = [
        {"prompt": x[:-1], "chosen": x[-1:], "rejected": y} for x, y in zip(chats, rejected, strict=True)
    ]
    write_lines(folder / "preferences.jsonl", pairs)
    triplets = [
        {
            "query": f"w{n} {text(n, 4)}",
            "positive": text(n % 30 + 2, 19),
            "negatives": [f"w{k} {text(n + k, 25)}" for k in range(1 + n % 3)],
        }
        for n in numbers
    ]
    write_lines(folder / "triplets.jsonl", triplets)
    rows = [f"{text(n, 12)},{text(n + 7, 20)},{n * n % 11 / 2}" for n in numbers]
    (folder / "similar.csv").write_text("\n".join(["sentence1,sentence2,score", *rows]) + "\n")
    rows = [f"w{n % 8} {text(n % 8, 4)},{text(n + 7, 20)},{n % 3 % 2}" for n in numbers]
    (folder / "judged.csv").write_text("\n".join(["query,document,label", *rows]) + "\n")
    return folder


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@functools.cache
def encoder_in(folder, seed=0):
    return write_model(folder / f"encoder{seed}", Head("none"), seed, {})


@functools.cache
def reranker_in(folder, seed=0):
    return write_model(folder / f"reranker{seed}", Head("classify", ("LABEL_0",)), seed, {"recipe": "rerank"})


def write_model(out, head, seed, settings):
    config = BertConfig(layers=1, embed=16, heads=2, mlp=24, vocab=len(VOCAB), positions=32, init_std=0.5)
    model = jax.jit(lambda: config.build(jax.random.key(seed), head))()
    tokenizer = Tokenizer(wordpiece.from_vocabulary(VOCAB, lowercase=True), name="")
    write_folder(
        out, model, config=config, head=head, tokenizer=tokenizer, settings=settings, layout=ml.Layout()
    )
    return out


@functools.cache
def index_in(folder):
    ml.index(folder / "passages.jsonl", encoder=encoder_in(folder), out=folder / "index", devices=1)
    return folder / "index"


def tiny_config(folder, case, settings=None, **options):
    recipe, file = CASES[case]
    chosen = {key: value for key, value in SMALL.items() if key != "model.init"}
    chosen |= (
        {"data.vocab_size": 283}
        if recipe in ("lm", "rag", "chat", "dpo")
        else {"data.tokenizer": folder / "vocab.txt"}
    )
    if recipe in ("chat", "dpo"):
        chosen |= {"model.positions": 128, "data.length": 96, "lora.rank": 4, "lora.dropout": 0.2}
    if case == "listwise":
        chosen |= {"task.loss": "listwise"}
    if recipe == "rag":
        chosen |= {"model.architecture": "llama"}
        chosen |= {"task.index": index_in(folder), "task.k": 2, "task.temperature": 2, "data.length": 56}
        chosen |= {f"task.{part}_marker": part[0] for part in ("question", "context", "answer")}
        chosen |= {"decode.max_new_tokens": 4, "task.answer_room": 4}
    if recipe in ("translate", "t5_pretrain", "seq2seq"):
        chosen |= {"model.init_std": 1, "data.target_length": 16, "decode.beams": 2, "task.z_loss": 1e-2}
        chosen |= {} if recipe == "translate" else {"model.head": 6, "model.gated": case == "spans"}
        chosen |= {"model.tie_output": case == "seq2seq"}
    chosen |= options.pop("set", {})  # Unlike `settings`, these may name another architecture.
    options = {"size": "tiny", "data": folder / file} | options
    if "init" in options:
        del options["size"]
        chosen = {key: value for key, value in chosen.items() if not key.startswith(("model.", "data.t"))}
    return getattr(ml.recipes, recipe)(**options, set=chosen | {"eval.every": None}).override(settings or {})
