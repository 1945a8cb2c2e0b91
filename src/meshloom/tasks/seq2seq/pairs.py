"""Tasks whose examples are pairs of texts, and whose predictions are written and scored as text."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from meshloom.data.corpus import DataConfig
from meshloom.errors import require
from meshloom.models import transformer
from meshloom.models.heads import Head
from meshloom.readers.rows import Row
from meshloom.readers.tables import Table
from meshloom.tasks.seq2seq.config import PairsConfig, TranslateConfig, Wording
from meshloom.tasks.seq2seq.metrics import text_scores
from meshloom.tasks.seq2seq.rows import PairRows, Pairs
from meshloom.tasks.seq2seq.task import TextToText
from meshloom.tasks.seq2seq.texts import Pair, pairs, read_table, with_direction, worded
from meshloom.tasks.task import Dataset, Prediction, Raw
from meshloom.tasks.user_code import call, is_function, load_function

P = TypeVar("P", bound=PairsConfig)
_AT_ONCE = 4096  # Texts to tokenise.


class PairsTask(TextToText[P]):
    skips_half_empty: ClassVar[bool] = False
    """Whether a pair with one empty side is a fault of the data, and not an example."""

    @classmethod
    def open(cls, paths: Sequence[str], data: DataConfig, *, cache: Path, labelled: bool = True) -> Raw:
        return read_table(paths, data, labelled=labelled)

    @property
    def score_names(self) -> Sequence[str]:
        return (*self.wording(None).score_names, *super().score_names)

    def settled(self, raw: Raw, head: Head | None) -> Self:
        if not isinstance(raw, Table):
            return self
        return replace(self, data=with_direction(raw.rows[0], self.data, self.config))

    def wording(self, part: str | None) -> Wording:
        return self.config

    def dataset(self, raw: Raw, *, labelled: bool = True) -> Dataset:
        assert isinstance(raw, Table)
        return self._pairs(raw, None, labelled=labelled)

    def prompts(self, texts: Sequence[str], places: Sequence[str]) -> list[list[int]]:
        wording = self.wording(None)
        length = self.data.length
        whole = [
            worded(Row(place, {}, ()).as_text(text, "text"), wording)
            for text, place in zip(texts, places, strict=True)
        ]
        prompts = [[*self.tokenizer.encode_with_sentinels(text), self.end] for text in whole]
        for ids, place in zip(prompts, places, strict=True):
            require(
                len(ids) <= length,
                f"{place}: this has {len(ids):,} tokens, and --length is {length}. Raise that.",
            )
        return prompts

    def predictions(self, dataset: Dataset, outputs: Sequence[Sequence[int]]) -> list[Prediction]:
        written = [self.tokenizer.decode(ids).strip() for ids in outputs]
        if self.skips_half_empty:
            written = [
                "" if pair.is_empty else text for pair, text in zip(dataset.records, written, strict=True)
            ]
        return [{"prediction": self._postprocessed(text, dataset.part)} for text in written]

    def scores_writing(self, dataset: Dataset) -> bool:
        return bool(dataset.prompts and self.wording(dataset.part).metrics)

    def written_scores(self, dataset: Dataset, predictions: Sequence[Prediction]) -> dict[str, Any]:
        return text_scores(
            [each["prediction"] for each in predictions], dataset.references, self.wording(dataset.part)
        )

    def _postprocessed(self, text: str, part: str | None) -> Any:
        function = self.wording(part).postprocess
        return call(function, text, place=f"On {text!r:.60}") if function else text

    def _pairs(self, table: Table, part: str | None, *, labelled: bool) -> Dataset:
        wording = self.wording(part)
        notes = Counter[str]()
        kept = list[Pair]()
        for name in filter(is_function, wording.metrics):
            load_function(name)  # A wrong name shows now, and not at the first evaluation.
        for row, pair in zip(table.rows, pairs(table, self.data, wording, labelled=labelled), strict=True):
            if pair is None and not labelled:
                raise row.error(f"{wording.preprocess} leaves this out, but every record needs a prediction.")
            if pair is None:
                notes[f"left out by {wording.preprocess}"] += 1
            elif self.training and (any if self.skips_half_empty else all)((pair.is_empty, not pair.target)):
                notes["skipped as empty"] += 1
            else:
                kept.append(pair)
        tokenised = self._tokenised(kept, notes)
        examples = Pairs(tokenised if self.training else (listed := list(tokenised)))
        summary = f"{len(examples):,} {'pairs' if labelled else 'texts'}"
        dataset = Dataset(PairRows.of(examples), examples.fingerprint, summary, part=part, notes=notes)
        if self.training:
            return dataset
        references = [self._postprocessed(pair.target, part) if labelled else "" for pair in kept]
        return replace(dataset, records=kept, references=references, prompts=[source for source, _ in listed])

    def _tokenised(self, kept: Sequence[Pair], notes: Counter[str]) -> Iterator[tuple[list[int], list[int]]]:
        def encoded(side: int) -> Iterator[list[int]]:
            groups = (kept[start : start + _AT_ONCE] for start in range(0, len(kept), _AT_ONCE))
            return itertools.chain.from_iterable(
                self.tokenizer.encode([str(p[side]) for p in some]) for some in groups
            )

        length, target_length = self.room
        end = self.end
        for source, target in zip(encoded(0), encoded(1), strict=True):
            too_long = len(source) >= length, len(target) >= target_length
            if any(too_long) and self.training and self.config.overlong == "drop":
                notes["dropped as too long"] += 1
                continue
            notes["with the source truncated"] += too_long[0]
            notes["with the target truncated"] += too_long[1]
            yield [*source[: length - 1], end], [*target[: target_length - 1], end]


class Translate(PairsTask[TranslateConfig]):
    Config = TranslateConfig
    usual_model = transformer.SIZES["base"]
    skips_half_empty = True
