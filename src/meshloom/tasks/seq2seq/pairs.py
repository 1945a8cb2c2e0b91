"""Tasks whose examples are pairs of texts, and whose predictions are generated and scored as text."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

from meshloom.data.config import DataConfig
from meshloom.data.table import Table
from meshloom.errors import require
from meshloom.models.config import Head
from meshloom.models.registry import FAMILIES
from meshloom.readers.rows import Column, Row
from meshloom.settings import keys
from meshloom.storage.cache import Entry
from meshloom.tasks.features import Dataset, Mode, Records
from meshloom.tasks.seq2seq.batches import TokenisedPairs, write_pairs
from meshloom.tasks.seq2seq.config import PairsConfig, TextConfig, TranslateConfig
from meshloom.tasks.seq2seq.metrics import text_scores
from meshloom.tasks.seq2seq.task import Seq2SeqFeatures, Seq2SeqObjective, Seq2SeqScores
from meshloom.tasks.seq2seq.texts import (
    Pair,
    pair_columns,
    pairs,
    read_pairs,
    used_columns,
    with_direction,
    with_template,
)
from meshloom.tasks.shared.user_code import call, code_in, is_function, load_function
from meshloom.tasks.task import Generation, Prediction, Prompt, Task
from meshloom.tokenization.tokenizer import Tokenizer

P = TypeVar("P", bound=PairsConfig)
_TEXTS_AT_ONCE = 4096


class PairsFeatures(Seq2SeqFeatures[P]):
    @staticmethod
    def usual_columns(data: DataConfig) -> Sequence[Column]:
        return pair_columns(data)

    def columns(self, row: Row) -> Sequence[Column] | None:
        return used_columns(row, self.data, self.config.text_config(None))

    def rows(self, data: DataConfig, mode: Mode) -> Iterator[Row]:
        return read_pairs(data, labelled=mode != "predict")

    def is_cacheable(self, table: Table) -> bool:
        """A function of the user's may change at any time."""
        runs_code = any(key.endswith("preprocess") for key in code_in(keys(self.config, prefix="task.")))
        return super().is_cacheable(table) and not runs_code

    def resolve(self, records: Records, tokenizer: Tokenizer, head: Head | None) -> Self:
        if not isinstance(records, Table):
            return self
        return replace(self, data=with_direction(records[0], self.data, self.config))

    def for_training(self, records: Records) -> Self:
        """Targets that are numbers get their names from the schema."""
        config = self.config
        if not isinstance(records, Table) or config.classes or config.target_template or config.preprocess:
            return self
        first = records[0]
        targets = [x for x in self.columns(first) or () if x.setting == "data.label_field"]
        names = first.class_names.get(first.find(targets[0]) or "", ())
        return self if self.data.is_legacy else self.with_config(replace(config, classes=tuple(names)))

    def dataset(self, records: Records, tokenizer: Tokenizer, mode: Mode) -> Dataset:
        assert isinstance(records, Table)
        return self._pairs(records, tokenizer, mode, part=None)

    def _pairs(self, table: Table, tokenizer: Tokenizer, mode: Mode, *, part: str | None) -> Dataset:
        text_config = self.config.text_config(part)
        for name in filter(is_function, text_config.metrics):
            load_function(name)  # A wrong name shows now, and not at the first evaluation.
        kept: list[Pair] = []
        prompts: list[list[int]] = []

        def write(entry: Entry, table: Table, tokenizer: Tokenizer, mode: Mode, notes: Counter[str]) -> None:
            def tokenised() -> Iterator[tuple[list[int], list[int]]]:
                usable = self._usable(table, text_config, tokenizer, mode, notes)
                while group := list(itertools.islice(usable, _TEXTS_AT_ONCE)):
                    ids = list(self._tokenised(group, tokenizer, mode, notes))
                    if mode != "train":  # Only an evaluation needs the sources again, as prompts.
                        kept.extend(_with_texts(pair, tokenizer) for pair in group)
                        prompts.extend(source for source, _ in ids)
                    yield from ids

            write_pairs(entry, tokenised())

        key = part, self.first_ids(tokenizer)
        entry, notes = self.tokenised(table, tokenizer, mode, write, cacheable=mode == "train", key=key)
        source = TokenisedPairs(entry)
        summary = f"{len(source):,} {'texts' if mode == 'predict' else 'pairs'}"
        dataset = Dataset(self.examples(source), source.fingerprint, summary, part=part, notes=notes)
        if mode == "train":
            return dataset
        references = ["" if mode == "predict" else _postprocessed(pair.target, text_config) for pair in kept]
        return replace(dataset, records=kept, references=references, prompts=prompts)

    def _usable(
        self, table: Table, text_config: TextConfig, tokenizer: Tokenizer, mode: Mode, notes: Counter[str]
    ) -> Iterator[Pair]:
        for pair in pairs(table, self.data, text_config, notes, labelled=mode != "predict"):
            if pair.ids:
                ids = pair.ids.trimmed(tokenizer, first=self.first_ids(tokenizer))
                pair = pair._replace(ids=ids, is_empty=not ids.source)
            empty_sides = [pair.is_empty, not pair.has_target]
            is_empty = any(empty_sides) if self.config.needs_both_sides else all(empty_sides)
            if mode == "train" and is_empty:
                notes["skipped as empty"] += 1
            else:
                yield pair

    def _tokenised(
        self, group: Sequence[Pair], tokenizer: Tokenizer, mode: Mode, notes: Counter[str]
    ) -> Iterator[tuple[list[int], list[int]]]:
        first = self.first_ids(tokenizer)
        source_capacity, target_capacity = (length - len(first) - 1 for length in self.max_lengths)
        end = tokenizer.end
        sources = tokenizer.encode([pair.source.rstrip() if pair.ids else pair.source for pair in group])
        targets = tokenizer.encode([pair.target for pair in group])
        for pair, source, target in zip(group, sources, targets, strict=True):
            if pair.ids:
                source = [*source, *pair.ids.source]
                target = list(pair.ids.target)
            is_source_long = len(source) > source_capacity
            is_target_long = len(target) > target_capacity
            if (is_source_long or is_target_long) and mode == "train" and self.config.overlong == "drop":
                notes["dropped as too long"] += 1
                continue
            notes["with the source truncated"] += is_source_long
            notes["with the target truncated"] += is_target_long
            source = tokenizer.truncated(source, source_capacity)
            target = tokenizer.truncated(target, target_capacity)
            yield [*first, *source, end], [*first, *target, end]


class PairsScores(Seq2SeqScores[P]):
    @property
    def names(self) -> Sequence[str]:
        return (*self.config.text_config(None).score_names, *super().names)

    def predictions(self, dataset: Dataset, outputs: Sequence[Sequence[int]]) -> list[Prediction]:
        text_config = self.config.text_config(dataset.part)
        predictions = []
        for pair, ids in zip(dataset.records, outputs, strict=True):
            has_sentinels = "<extra_id_" in pair.source
            text = "" if pair.is_empty else self.tokenizer.decode(ids, sentinels=has_sentinels).strip()
            predictions.append({"prediction": _postprocessed(text, text_config)})
        return predictions


class PairsGeneration(Generation[PairsFeatures[Any]]):
    @property
    def stop_ids(self) -> tuple[int, ...]:
        return self.tokenizer.stop_ids or (self.tokenizer.end,)

    def prompts(self, texts: Sequence[str], locations: Sequence[str]) -> list[Prompt]:
        text_config = self.features.config.text_config(None)
        length = self.features.data.length
        positions = self.features.model.max_length
        first = self.features.first_ids(self.tokenizer)
        prompts = []
        for text, location in zip(texts, locations, strict=True):
            source = with_template(Row(location, {}, ()).as_text(text, "text"), text_config)
            ids = [*first, *self.tokenizer.encode_with_sentinels(source), self.tokenizer.end]
            require(
                len(ids) <= positions,
                f"{location}: this has {len(ids):,} tokens, and the model has {positions:,} positions. "
                "Shorten it, or give it to `predict` in a file, which truncates it.",
            )
            require(
                len(ids) <= length,
                f"{location}: this has {len(ids):,} tokens, and --length is {length}. Raise that.",
            )
            prompts.append(Prompt(ids))
        return prompts

    def is_scored(self, dataset: Dataset) -> bool:
        return bool(dataset.prompts and self.features.config.text_config(dataset.part).metrics)

    def scores(self, dataset: Dataset, predictions: Sequence[Prediction]) -> dict[str, Any]:
        predicted = [each["prediction"] for each in predictions]
        return text_scores(predicted, dataset.references, self.features.config.text_config(dataset.part))


TRANSLATE = Task(
    name="translate",
    head="seq2seq",
    config=TranslateConfig,
    features=PairsFeatures,
    objective=Seq2SeqObjective,
    scores=PairsScores,
    generation=PairsGeneration,
    default_model=FAMILIES["transformer"].sizes["base"],
    default_length=512,
)


def _with_texts(pair: Pair, tokenizer: Tokenizer) -> Pair:
    """Scores compare texts, so a pair of ids gets those that they spell."""
    if not pair.ids:
        return pair
    source = pair.source + tokenizer.decode(pair.ids.source).strip()
    return Pair(source, tokenizer.decode(pair.ids.target).strip(), pair.is_empty)


def _postprocessed(text: str, text_config: TextConfig) -> Any:
    function = text_config.postprocess
    return call(function, text, location=f"On {text!r:.60}") if function else text
