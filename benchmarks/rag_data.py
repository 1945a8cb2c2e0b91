"""Writes the 848 questions that have a human's long answer and a marked passage, and all their passages.

    python benchmarks/rag_data.py ../shared/data/eli5 FOLDER

Every fifth question, in the order of a hash of its text, is held out.
"""

import csv
import gzip
import hashlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def table(path: Path) -> list[Record]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def clapnq(folder: Path, passages: dict[str, Record]) -> Iterator[Record]:
    """CLAPnq's own passages, and for questions whose passage is not among those, Natural Questions'."""
    passages |= {row["id"]: row for row in table(folder / "clapnq_small_passages.tsv")}
    with gzip.open(folder / "nq_complex_qa.jsonl.gz") as file:
        paragraphs = {str(row["q_id"]): row for row in map(json.loads, file)}
    by_text: dict[str, str] = {}
    dev = table(folder / "clapnq_question_dev_answerable.tsv")
    train = table(folder / "clapnq_question_train_answerable.tsv")
    for row in dev + train:
        right = row["doc-id-list"]
        found = paragraphs.get(row["id"])
        if found and right not in passages:
            right = by_text.setdefault(found["answer"], f"nq-{row['id']}")
            passages[right] = {"id": right, "title": found["wiki_title"], "text": found["answer"].strip()}
        if right in passages:
            answers = [answer for answer in row["answers"].split("::") if answer.strip()]
            yield {"id": row["id"], "question": row["question"], "answers": answers, "passage_ids": [right]}


def webgpt(folder: Path, passages: dict[str, Record]) -> Iterator[Record]:
    answers = json.loads(gzip.decompress((folder / "webgpt_answers.json.gz").read_bytes()))
    human = {row["question_id"]: row["human_answer"] for row in answers}
    by_text: dict[str, str] = {}
    for row in json.loads((folder / "webgpt_docs_human.json").read_text()):
        right = [by_text.setdefault(doc["text"], f"webgpt-{len(by_text)}") for doc in row["docs"]]
        for id_, doc in zip(right, row["docs"], strict=True):
            passages[id_] = {"id": id_, "title": doc["title"], "text": doc["text"]}
        if answer := human[row["question_id"]]:
            id_ = f"webgpt-{row['question_id']}"
            yield {"id": id_, "question": row["question"], "answers": [answer], "passage_ids": right}


def main(source: Path, out: Path) -> None:
    passages: dict[str, Record] = {}
    questions = [*clapnq(source, passages), *webgpt(source, passages)]
    questions.sort(key=lambda each: hashlib.sha256(each["question"].encode()).digest())
    train = [each for number, each in enumerate(questions) if number % 5]
    out.mkdir(parents=True, exist_ok=True)
    for name, records in {"passages": list(passages.values()), "train": train, "dev": questions[::5]}.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        print(f"{name}: {len(records):,}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
