"""What `predict` does with a pretrained encoder: the likeliest tokens for each mask in a text."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from meshloom.data.table import Table
from meshloom.errors import require
from meshloom.models.config import Head
from meshloom.models.heads import MaskedLM
from meshloom.models.registry import FAMILIES
from meshloom.nn.context import Context
from meshloom.settings import FREE
from meshloom.tasks.features import Dataset, Features, Mode, Records
from meshloom.tasks.shared.batches import Batch, blank_row
from meshloom.tasks.shared.losses import counts
from meshloom.tasks.shared.sequences import Example, Sequences
from meshloom.tasks.task import Objective, Prediction, Scores, Task
from meshloom.tokenization.template import Template
from meshloom.tokenization.tokenizer import Tokenizer
from meshloom.training.evaluation import Outputs
from meshloom.training.metrics import Metrics


@dataclass(frozen=True, kw_only=True)
class FillMaskConfig:
    top_k: Annotated[int, FREE] = 5

    def __post_init__(self) -> None:
        require(0 < self.top_k <= 1000, f"task.top_k is {self.top_k}. It must be from 1 to 1,000.")


class FillMaskFeatures(Features[FillMaskConfig]):
    def dataset(self, records: Records, tokenizer: Tokenizer, mode: Mode) -> Dataset:
        assert isinstance(records, Table)
        require(
            mode == "predict", "Filled masks have no scores. Leave out --recipe to score the model on text."
        )
        mask_id = tokenizer.special("mask")
        mask = tokenizer.spell(mask_id)
        texts = [
            re.sub(r"\[MASK\]|<mask>", lambda _: mask, row.text(self.data.text_column())) for row in records
        ]
        require(
            records[0].number or any(mask in text for text in texts),
            f"{records[0].location}: no text has a {mask}, and this model only fills those in. For a class, "
            "tag or answer, fine-tune it first, as in `meshloom train classify --init MODEL --data FILE`.",
        )
        template = Template(tokenizer, pair=False)
        notes = Counter[str]()

        def examples() -> Iterator[Example]:
            for whole in tokenizer.encode(texts):
                [kept] = template.truncate([whole], self.data.length)
                ids, type_ids, _ = template(kept)
                positions = [position for position, id_ in enumerate(ids) if id_ == mask_id]
                notes[f"truncated to {self.data.length} tokens"] += kept != whole
                notes["with no mask"] += not positions
                yield Example(ids, type_ids, positions, [0 for _ in positions])

        sequences = Sequences.of(examples(), length=self.data.length)
        return Dataset(sequences, "", f"{len(texts):,} texts", texts, notes=notes)

    def blank_row(self) -> Batch:
        return blank_row(self.data.length, labels=1)

    def shown_labels(self, row: Batch, tokenizer: Tokenizer) -> Mapping[int, str]:
        return dict.fromkeys(row.labels_by_index(), "")


class FillMaskObjective(Objective[FillMaskConfig]):
    @property
    def head(self) -> Head:
        return Head("masked-lm")

    def __call__(self, model: MaskedLM, batch: Batch, ctx: Context) -> tuple[Metrics, Outputs]:
        logits = model.word_logits(model.encoder(batch.tokens, ctx, batch.indices), ctx)
        count = min(self.config.top_k, self.model.vocab or 1)
        probabilities, ids = jax.lax.top_k(jax.nn.softmax(logits), count)
        return counts(batch.tokens), batch.outputs(
            jnp.stack([ids.astype(jnp.float32), probabilities], axis=-1)
        )


class FillMaskScores(Scores[FillMaskConfig]):
    @property
    def names(self) -> Sequence[str]:
        return ()

    def predictions(self, dataset: Dataset, outputs: np.ndarray) -> list[Prediction]:
        assert isinstance(dataset.examples, Sequences)
        return list(map(self._predict, dataset.records, dataset.examples.by_example(outputs)))

    def _predict(self, text: str, outputs: np.ndarray) -> Prediction:
        masks: list[list[dict[str, Any]]] = [
            [{"text": self.tokenizer.readable([int(id_)]).strip(), "score": score} for id_, score in choices]
            for choices in outputs.tolist()
        ]
        best = [choices[0] for choices in masks]
        for each in best:
            text = text.replace(self.tokenizer.specials["mask"], each["text"], 1)
        return {
            "prediction": " ".join(each["text"] for each in best),
            "score": math.prod(each["score"] for each in best) if best else None,
            "text": text,
            "masks": masks,
        }


FILL_MASK = Task(
    name="fill-mask",
    head="masked-lm",
    config=FillMaskConfig,
    features=FillMaskFeatures,
    objective=FillMaskObjective,
    scores=FillMaskScores,
    default_model=FAMILIES["bert"].sizes["base"],
    inference_defaults=lambda _: {"data.parse_control_tokens": True},
)
