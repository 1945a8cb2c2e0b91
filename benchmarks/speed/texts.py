"""The texts of the jobs that do not read a file as it is."""

import gzip
import json
from pathlib import Path

from meshloom.data.table import Table
from meshloom.readers.config import ReaderConfig
from meshloom.storage.files import cache_folder

WIKITEXT = "wikitext-2/wiki.valid.raw.gz"
PREFIX = "translate English to German: "


def openings(data: Path) -> list[str]:
    """The first 24 words of WikiText's long paragraphs."""
    lines = gzip.decompress((data / WIKITEXT).read_bytes()).decode().splitlines()
    return [" ".join(line.split()[:24]) for line in lines if len(line) > 400]


def to_translate(data: Path) -> list[str]:
    return [PREFIX + text for text in _column(data / "multi30k/val.en.gz", "text")]


def reviews(data: Path) -> list[str]:
    return _column(data / "glue/SST-2/dev.tsv", "sentence")


def passages(data: Path) -> list[str]:
    return _column(data / "eli5/clapnq_small_passages.tsv", "text")


def uneven(data: Path) -> Path:
    """A table in which one text in four is one of XSum's articles, and the others are single sentences.

    The labels mean nothing. With easy ones the gradients would soon be denormal, and time the processor's
    slow path.
    """
    articles = json.loads(gzip.decompress((data / "summaries/xsum_entfa_460.json.gz").read_bytes()))
    texts = [each[key] for key in ("source", "reference", "prediction") for each in articles]
    texts += openings(data)[: len(articles)]
    rows = [{"text": text, "label": ("even", "odd")[number % 2]} for number, text in enumerate(texts)]
    return _saved("uneven", rows)


def squad_pairs(data: Path) -> Path:
    """Each of SQuAD's paragraphs with its first question. No text comes twice, so no negative is left out."""
    articles = json.loads(gzip.decompress((data / "squad/dev-v1.1.json.gz").read_bytes()))["data"]
    by_question = {x["qas"][0]["question"]: x["context"] for each in articles for x in each["paragraphs"]}
    return _saved("squad-pairs", [{"query": query, "positive": text} for query, text in by_question.items()])


def uneven_pairs(data: Path) -> Path:
    """As in `uneven`, one positive in four is an article, here for its summary. The others are SNLI's."""
    articles = json.loads(gzip.decompress((data / "summaries/xsum_entfa_460.json.gz").read_bytes()))
    by_query = {each["reference"]: each["source"] for each in articles[:240]}
    sentences = Table.read([str(data / "pairs/snli-triplets.jsonl.gz")], ReaderConfig())
    by_positive = {row.fields["positive"].lower().strip(" ."): row.fields["anchor"] for row in sentences}
    by_query |= {query: positive for positive, query in by_positive.items()}
    return _saved("uneven-pairs", [{"query": query, "positive": text} for query, text in by_query.items()])


def _saved(name: str, rows: list[dict[str, str]]) -> Path:
    file = cache_folder(None) / f"benchmark/{name}.jsonl"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def _column(file: Path, name: str) -> list[str]:
    return [row.fields[name].strip() for row in Table.read([str(file)], ReaderConfig())]
