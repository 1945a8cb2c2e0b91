"""How far the vectors of an index, and of questions, are from those of sentence-transformers.

    python benchmarks/encoder_agreement.py PASSAGES QUESTIONS [ENCODER...]

Both files are those of rag_data.py. It needs `pip install sentence-transformers`.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

import meshloom as ml
from meshloom.retrieve.encoder import Encoder
from meshloom.retrieve.index import Index

COUNT = 256


def compare(name: str, passages: list[str], questions: list[str], folder: Path) -> None:
    (folder / "passages.jsonl").write_text("\n".join(passages))
    ml.index(folder / "passages.jsonl", encoder=name, out=folder / "index")
    index = Index.open(str(folder / "index"))
    theirs = SentenceTransformer(name, device="cpu")
    query_prefix = "query: " if "e5" in name else ""  # From E5's model card.
    passage_prefix = "passage: " if "e5" in name else ""
    texts = [f"{each.title} {each.text}".strip() for each in index.at(range(len(index)))]
    of_passages = np.abs(index.vectors - theirs.encode(texts, prompt=passage_prefix)).max()
    question_vectors = Encoder(name, "question", {}, layout=ml.Layout(), cache=folder).alone(questions)
    of_questions = np.abs(question_vectors - theirs.encode(questions, prompt=query_prefix)).max()
    print(f"{name}: passages differ by {of_passages:.1e}, questions by {of_questions:.1e}")


def main(passages: str, questions: str, *names: str) -> None:
    lines = Path(passages).read_text().splitlines()
    asked = [json.loads(line)["question"] for line in Path(questions).read_text().splitlines()]
    for name in names or ["sentence-transformers/all-MiniLM-L6-v2"]:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, lines[:: len(lines) // COUNT][:COUNT], asked[:COUNT], Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
