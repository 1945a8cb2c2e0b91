"""The examples in the README and the manual run, on tiny models under the hub's names."""

import io
import re
import shlex
import shutil
import types
from pathlib import Path

import pytest
import sklearn.metrics
from helpers import VOCAB, bert_record, finish, spawn
from labelled import encoder_in, reranker_in, text, write_lines

import meshloom as ml
from meshloom.cli.main import parse
from meshloom.models.registry import FAMILIES
from meshloom.tasks.registry import TASKS
from meshloom.tasks.toy import Toy

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path.read_text() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
MEASUREMENTS = ("performance", "promises", "accelerators")  # Their commands are only parsed.
NARROW = {"model.layers": 1, "model.embed": 16, "model.heads": 4, "model.mlp": 16}
# What is too large for a test, and what takes its place.
SMALLER = {
    r"--size \S+": "--size tiny",
    r"--(steps|epochs) \d+": "--steps 2",
    r"(resume \S+) --steps 2": r"\1 --steps 3",
    r"@\d+": "@2",
    r"--stop-after 4h": "--stop-after 1",
    r"fsdp=16,tensor=8": "fsdp=2,tensor=2",
    r"--length \d+": "--length 32",
    r"stride=512": "stride=8",
    r"launch -n 4": "launch -n 2",
    r"--out store/ --task": "--out part/ --task",
    r"MODEL": "google-bert/bert-base-uncased",
    r"layer\.\[0-5\]": "layer.0",
    r"steps=1000": "steps=2",
    r"(ml\.recipes\.\w+\()": r"\1steps=2, batch=8, ",
    r'"train.steps": 2000': '"train.steps": 3',
}
# What a page takes for granted.
BEFORE = {
    "checkpoints": ["data prepare corpus/ --out store/"],
    "runs": [f"train toy --out {name}" for name in ("run", "other")],
    "models": ["train classify --init MODEL --data train.csv --eval-data dev.csv --out run"],
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)


def commands(page):
    lines = "".join(blocks(page, "(?:sh|toml)")).replace("\\\n", "").splitlines()
    return [
        found[1].partition(" > ")[0] for line in lines if (found := re.match(r"(?:# )?meshloom (.*)", line))
    ]


def smaller(example):
    for large, small in SMALLER.items():
        example = re.sub(large, small, example)
    return example


@pytest.fixture(scope="module")
def workplace(labelled, tmp_path_factory):
    """A folder with every file and model that the manual names."""
    folder = tmp_path_factory.mktemp("manual")
    lines = [text(n, 9) for n in range(40)]

    def write(names, rows):
        for name in names.split():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text("".join(f"{row}\n" for row in rows))

    write(
        "book.txt corpus.txt held-out.txt test.txt corpus/a.txt corpus/b.txt.gz",
        [f"{x}\n{x}\n" for x in lines],
    )
    write("abstracts/a.txt other-text/a.txt", [f"{x}\n{x}\n" for x in lines])
    write(
        " ".join(
            f"{a}{b}.{c}" for a in ("", "multi30k/") for b in ("train", "val", "test") for c in ("de", "en")
        ),
        lines,
    )
    write("train.csv dev.csv test.csv new.csv", ["text,label", *(f"{x},{'ab'[len(x) % 2]}" for x in lines)])
    write("reviews.csv", ["id,text,label", *(f"r{n},{x},{'ab'[len(x) % 2]}" for n, x in enumerate(lines))])
    write(
        "MRPC/train.tsv MRPC/dev.tsv",
        ["Quality\t#1 String\t#2 String", *(f"{len(x) % 2}\t{x}\t{x}" for x in lines)],
    )
    write("RTE/train.tsv RTE/dev.tsv", ["sentence1\tsentence2\tlabel", *(f"{x}\t{x}\tw1" for x in lines)])
    write("passages.tsv", ["id\ttext\ttitle", *(f"{n}\t{x}\tT" for n, x in enumerate(lines))])
    write("vocab.txt", VOCAB)
    write("mixture.toml", blocks("encoder-decoders", "toml"))
    for name in ("pairs", "held-out"):
        write_lines(folder / f"{name}.jsonl", [{"input": x, "target": x[:3]} for x in lines])
    for name in ("train", "dev", "test"):
        write_lines(
            folder / f"{name}.jsonl", [{"id": x, "question": x[:9], "answer": x[:3]} for x in lines[:9]]
        )
    (folder / "shards").mkdir()
    (folder / "shards/a.tfrecord").write_bytes(bert_record() * 9)

    def publish(names, recipe, data="book.txt", **settings):
        config = recipe(size="tiny", data=folder / data, devices=1, set=NARROW | settings)
        ml.Loop(config).export(folder / (names := names.split())[0])
        for name in names[1:]:
            shutil.copytree(folder / names[0], folder / name)

    bert = {"data.tokenizer": folder / "vocab.txt", "model.positions": 32, "model.init": "random"}
    publish(
        "google-bert/bert-base-uncased distilbert/distilbert-base-uncased", ml.recipes.bert_pretrain, **bert
    )
    publish(
        "distilbert/distilgpt2 openai-community/gpt2",
        ml.recipes.lm,
        **{"data.vocab_size": 400, "model.positions": 96},
    )
    llama = {"data.vocab_size": 400, "model.architecture": "llama", "model.positions": 96}
    publish("HuggingFaceTB/SmolLM2-135M", ml.recipes.lm, **llama)
    for name in ("chats.jsonl", "preferences.jsonl"):
        shutil.copy(labelled / name, folder)
    chat = llama | {"model.positions": 128}
    publish("HuggingFaceTB/SmolLM2-135M-Instruct", ml.recipes.chat, "chats.jsonl", **chat)
    publish(
        "google-t5/t5-small google/flan-t5-small",
        ml.recipes.seq2seq,
        "pairs.jsonl",
        **{"data.length": 32, "model.head": 4},
    )
    shutil.copytree(encoder_in(labelled), folder / "sentence-transformers/all-MiniLM-L6-v2")
    shutil.copytree(reranker_in(labelled), folder / "cross-encoder/ms-marco-MiniLM-L6-v2")
    write_lines(
        folder / "queries.jsonl", [{"query": f"w{n}", "positive": f"T {x}"} for n, x in enumerate(lines)]
    )
    return folder


@pytest.mark.parametrize("page", PAGES)
def test_every_command_parses_and_every_link_and_setting_exists(page):
    for command in commands(page):
        assert callable(parse(shlex.split(command, comments=True)))
    home = ROOT if page == "README" else ROOT / "docs"
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([\w-]+))?\)", PAGES[page]):
        assert not file or (home / file).exists(), file
        headings = (
            re.findall(r"^#+ (.*)", (home / file).read_text() if file else PAGES[page], re.MULTILINE)
            if anchor
            else []
        )
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings
        ], anchor
    for key in re.findall(
        r"`((?:train|optimizer|execution|checkpoint|eval|decode)\.[a-z_0-9]+)[`=]", PAGES[page]
    ):
        assert key.endswith(("jsonl", "json", "csv", "gin", "py")) or f"`{key}`" in PAGES["settings"], key


def model_types():
    """The manual's table."""
    yield "| `model_type` | recipes | classes in and out | `--size` |"
    yield "| --- | --- | --- | --- |"
    for name, family in FAMILIES.items():
        recipes = [
            f"`{recipe}`" for recipe, task in TASKS.items() if task.suits(family) and recipe != "fill-mask"
        ]
        classes = [re.sub(r"^.*?(?=For|LMHead|Model$)", "", each) for each in family.classes.values()]
        sizes = [size for size, config in family.sizes.items() if config.architecture == name]
        sized = f"`{family.short_name}-` {', '.join(sizes)}" if sizes else "BERT's"
        yield f"| {name} | {', '.join(recipes)} | {', '.join(classes)} | {sized} |"


def test_the_table_of_model_types_is_what_the_code_says():
    table = "\n".join(model_types())
    assert table in PAGES["models"], f"docs/models.md should have:\n{table}"


@pytest.mark.system
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page not in MEASUREMENTS and (commands(page) or blocks(page, "python"))],
)
def test_the_examples_run(cli, workplace, tmp_path, monkeypatch, page):
    monkeypatch.chdir(shutil.copytree(workplace, tmp_path / "work"))
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    for command in [*BEFORE.get(page, []), *commands(page)]:
        words = shlex.split(smaller(command), comments=True)
        words += tiny_flags(words)
        status, *output = finish(spawn(*words)) if words[0] == "launch" else cli(*words)
        assert not status, f"{command}\n{output[-1]}"
    names = {"ml": ml, "sklearn": sklearn, "wandb": types.SimpleNamespace(log=lambda row, step: None)}
    names |= {"Mine": lambda width: Toy(hidden_odd=width), "function": lambda weights, x: x}
    for example in blocks(page, "python"):
        if "transformers" in example:
            names["transformers"] = pytest.importorskip("transformers")
            pytest.importorskip("torch")
        exec(smaller(example), names)


def tiny_flags(words):
    """What a command needs besides, to end in seconds."""
    command = words[words.index("--") + 1 :] if "--" in words else words
    given = " ".join(command)
    flags = []
    is_replay = command[:2] == ["verify", "run"]
    if command[0] in ("train", "verify") and not is_replay:
        flags += ["--steps", 2] * ("--steps" not in given)
        if command[1] != "toy":
            flags += ["--batch", 8]
            is_new = "--init" not in given and "--config" not in given
            flags += ["--size", "tiny", "--length", 32] * is_new
            flags += [
                f"--set={key}={value}" for key, value in NARROW.items() if is_new and "stage" not in given
            ]
    if command[0] in ("train", "eval", "predict", "generate", "chat", "index") and "--mesh" not in given:
        flags += ["--devices", 1]
    if command[0] in ("train", "eval", "predict", "generate", "chat") and command[1] != "toy":
        flags += ["--set", "decode.max_new_tokens=3"]
    return flags
