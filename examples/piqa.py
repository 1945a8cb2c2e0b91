"""Scores a language model on PIQA (Bisk et al., 2020), by the log-probability that it gives each choice.

python examples/piqa.py valid.jsonl valid-labels.lst [MODEL]

As in lm-evaluation-harness's `acc_norm`, a log-probability is divided by the choice's characters.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow.json

import meshloom as ml

PUBLISHED = {"HuggingFaceTB/SmolLM2-135M": 0.684}


def main(questions: str, labels: str, model: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    records = pyarrow.json.read_json(questions).to_pylist()
    right = np.array(Path(labels).read_text().split(), int)
    prompts = [f"Question: {record['goal']}\nAnswer:" for record in records for _ in range(2)]
    choices = [record[key] for record in records for key in ("sol1", "sol2")]

    log_probs = ml.load(model).score(prompts, [f" {choice}" for choice in choices])
    per_character = np.divide(log_probs, list(map(len, choices))).reshape(-1, 2)
    accuracy = np.mean(per_character.argmax(axis=1) == right)
    published = f", where {PUBLISHED[model]:.1%} is published" if model in PUBLISHED else ""
    print(f"{model} gets {accuracy:.1%} of {len(records):,} questions right{published}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
