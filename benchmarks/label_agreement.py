"""A classifier of several labels, or a tagger of spans, against scikit-learn, seqeval and `transformers`.

python benchmarks/label_agreement.py goemotions RUN     on GoEmotions' test file
python benchmarks/label_agreement.py spans RUN FILE     on the rows of FILE that the run held out
"""

import csv
import gzip
import json
import sys
from pathlib import Path

import numpy as np
import seqeval.metrics
import sklearn.metrics
import transformers

import meshloom as ml

GOEMOTIONS = Path(__file__).parents[2] / "shared/data/goemotions/test.tsv.gz"
COMPARED = 500  # Texts that `transformers` runs too.


def goemotions(run: str) -> None:
    with gzip.open(GOEMOTIONS, "rt", newline="") as file:
        texts, cells, _ = zip(*csv.reader(file, delimiter="\t"), strict=True)
    model = ml.load(f"{run}/export")
    scores = model.evaluate(GOEMOTIONS)
    predictions = model.predict(list(texts))
    true = np.array([[label in cell.split(",") for label in model.labels] for cell in cells])
    predicted = np.array([[label in each["prediction"] for label in model.labels] for each in predictions])
    for average in ("macro", "micro"):
        theirs = sklearn.metrics.f1_score(true, predicted, average=average, zero_division=0)
        print(f"{average} F1: {scores[f'{average}_f1']:.6f}, and in scikit-learn {theirs:.6f}")
    print(f"accuracy: {scores['accuracy']:.6f}, and {sklearn.metrics.accuracy_score(true, predicted):.6f}")
    pipeline = transformers.pipeline("text-classification", f"{run}/export", top_k=None)
    differences = [
        abs(each["score"] - ours["probabilities"][each["label"]])
        for ours, theirs in zip(
            predictions, pipeline(list(texts[:COMPARED]), truncation=True, max_length=128), strict=False
        )
        for each in theirs
    ]
    print(f"On {COMPARED} texts, the pipeline's probabilities differ by at most {max(differences):.1e}.")


def spans(run: str, file: str) -> None:
    with gzip.open(file, "rt") as lines:
        records = list(map(json.loads, lines))
    held_out = [records[int(row)] for row in Path(run, "data/held-out.csv").read_text().split()[1:]]
    model = ml.load(f"{run}/export", length=512)
    scores = model.evaluate(
        held_out, metrics={"seqeval": lambda said, true: seqeval.metrics.f1_score(true, said)}
    )
    print(f"F1 on {len(held_out)} texts: {scores['f1']:.6f}, and in seqeval {scores['seqeval']:.6f}")
    predictions = model.predict([each["text"] for each in held_out])
    found = {
        (n, x["start_char"], x["end_char"]) for n, each in enumerate(predictions) for x in each["entities"]
    }
    true = {(n, x["start"], x["end"]) for n, each in enumerate(held_out) for x in each["spans"]}
    print(f"F1 by the file's characters: {2 * len(found & true) / (len(found) + len(true)):.6f}")
    pipeline = transformers.pipeline("token-classification", f"{run}/export", aggregation_strategy="first")
    theirs = {(n, x["start"], x["end"]) for n, each in enumerate(held_out) for x in pipeline(each["text"])}
    print(
        f"Of {len(found)} entities, the pipeline has {len(found & theirs)}, and {len(theirs - found)} others."
    )


if __name__ == "__main__":
    {"goemotions": goemotions, "spans": spans}[sys.argv[1]](*sys.argv[2:])
