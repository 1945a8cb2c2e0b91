"""The task of `seq2seq`: one set of pairs, or several tasks that are drawn at their rates."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, Self

from meshloom.data.config import DataConfig
from meshloom.data.corpus import Corpus
from meshloom.data.order import MixtureSource
from meshloom.data.table import Table
from meshloom.errors import InputError, require, unknown
from meshloom.models.config import Head
from meshloom.models.encoder_decoder import EncoderDecoder
from meshloom.models.registry import FAMILIES
from meshloom.nn.context import Context
from meshloom.storage.checksums import fingerprint
from meshloom.storage.paths import absolute
from meshloom.tasks.features import Dataset, Mode, Records
from meshloom.tasks.seq2seq.batches import PairExamples, Seq2SeqBatch, Source
from meshloom.tasks.seq2seq.config import Part, Seq2SeqConfig, TextConfig
from meshloom.tasks.seq2seq.pairs import PairsFeatures, PairsGeneration, PairsScores
from meshloom.tasks.seq2seq.task import Seq2SeqObjective
from meshloom.tasks.seq2seq.texts import is_direction_guessed, used_columns
from meshloom.tasks.shared.unused_columns import name_unused_columns
from meshloom.tasks.task import Prompt, Task
from meshloom.tokenization.tokenizer import Tokenizer
from meshloom.training.metrics import Count, Metrics

log = logging.getLogger(__name__)

_TEXT_SETTINGS = [each.name for each in fields(TextConfig)]
_PATHS = ("data", "target_data", "eval_data", "eval_target_data")


class MixtureFeatures(PairsFeatures[Seq2SeqConfig]):
    def read(self, data: DataConfig, mode: Mode) -> Records:
        config = self.config
        if mode == "train" and config.mixture:
            _check_mixture(config, data)
            records = {}
            for name, part in config.trained_tasks.items():
                part_data = replace(data, paths=part.data, target_paths=part.target_data)
                records[name] = self._read_part(name, part, part_data)
            return records
        if mode == "train":
            unused = ("temperature", "noise_density", "mean_span")
            _require_unset(config, unused, "without a mixture", prefix="task.")
        task = config.selected_task
        if mode == "eval" and task and data.paths:
            return {task: self._read_part(task, config.mixture[task], data)}
        return super().read(data, mode)

    def read_held_out(self, datasets: Mapping[str, DataConfig]) -> dict[str, Records]:
        mixture = self.config.mixture
        if not mixture:
            return super().read_held_out(datasets)
        for name in datasets:
            if name not in mixture:
                raise InputError(f"In a mixture, --eval-data is TASK=PATH. {unknown('task', name, mixture)}")
        from_parts = {
            name: replace(self.data, paths=part.eval_data, target_paths=part.eval_target_data)
            for name, part in mixture.items()
            if part.eval_data
        }
        return {
            name: {name: self._read_part(name, mixture[name], data)}
            for name, data in {**from_parts, **datasets}.items()
        }

    def adapt_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        corrupts_spans = any(part.objective == "spans" for part in self.config.mixture.values())
        return tokenizer.with_sentinels() if corrupts_spans else tokenizer

    def resolve(self, records: Records, tokenizer: Tokenizer, head: Head | None) -> Self:
        def with_absolute_paths(part: Part) -> Part:
            paths: dict[str, Any] = {key: tuple(map(absolute, getattr(part, key))) for key in _PATHS}
            return replace(part, **paths)

        if not self.config.mixture:
            return super().resolve(records, tokenizer, head)
        mixture = {name: with_absolute_paths(part) for name, part in self.config.mixture.items()}
        return self.with_config(replace(self.config, mixture=mixture))

    def dataset(self, records: Records, tokenizer: Tokenizer, mode: Mode) -> Dataset:
        if not isinstance(records, Mapping):
            _check_selected_task(self.config)
            return super().dataset(records, tokenizer, mode)
        datasets = {name: self._part_dataset(name, part, tokenizer, mode) for name, part in records.items()}
        return self._mixed(datasets) if mode == "train" else next(iter(datasets.values()))

    def _read_part(self, name: str, part: Part, data: DataConfig) -> Corpus | Table:
        require(data.paths, f"The task {name} has no files. Name them in task.mixture.{name}.data.")
        return (
            Corpus(data.paths, data, cache=self.cache)
            if part.objective == "spans"
            else self.table(data, "eval")
        )

    def _part_dataset(self, name: str, records: Corpus | Table, tokenizer: Tokenizer, mode: Mode) -> Dataset:
        if isinstance(records, Corpus):
            return self._corrupted_spans(records, tokenizer, self.config)
        first = records[0]
        if is_direction_guessed(first, self.data, self.config.text_config(name)):
            raise first.error(
                f"either of {' and '.join(first.columns)} could be the source. Say which, with the "
                f"template and target_template of the task {name}."
            )
        text_config = self.config.text_config(name)
        name_unused_columns(
            records.first_of_each_kind(), lambda row: used_columns(row, self.data, text_config)
        )
        return self._pairs(records, tokenizer, mode, part=name)

    def _mixed(self, datasets: Mapping[str, Dataset]) -> Dataset:
        sources: list[Source] = []
        notes = Counter[str]()
        for name, dataset in datasets.items():
            assert isinstance(dataset.examples, PairExamples)
            require(
                len(dataset.examples),
                f"The task {name} has no example to train on. Check its data and lengths.",
            )
            sources += dataset.examples.sources
            notes.update({f"of {name} {note}": count for note, count in dataset.notes.items()})
        examples = self.examples(*sources)
        limit = self.data.max_examples or len(examples)
        sizes = {name: min(len(dataset.examples), limit) for name, dataset in datasets.items()}
        rates = mixing_rates(sizes, self.config)
        mixture = tuple(map(MixtureSource, examples.starts, sizes.values(), rates))
        summary = ", ".join(
            f"{name} ({dataset.summary}, drawn {rate:.1%} of the time)"
            for (name, dataset), rate in zip(datasets.items(), rates, strict=True)
        )
        named = [(name, dataset.fingerprint) for name, dataset in datasets.items()]
        return Dataset(examples, fingerprint(named), summary, notes=notes, mixture=mixture)


class MixtureObjective(Seq2SeqObjective[Seq2SeqConfig]):
    def __call__(self, model: EncoderDecoder, batch: Seq2SeqBatch, ctx: Context) -> tuple[Metrics, None]:
        metrics, _ = super().__call__(model, batch, ctx)
        if batch.task_numbers is None:
            return metrics, None
        is_first = batch.source.mask & (batch.source.positions == 0)
        by_task = {
            f"examples/{name}": Count((is_first & (batch.task_numbers == number)).sum())
            for number, name in enumerate(self.config.trained_tasks)
        }
        return {**metrics, **by_task}, None


class MixtureScores(PairsScores[Seq2SeqConfig]):
    @property
    def names(self) -> Sequence[str]:
        from_parts = [name for part in self.config.mixture.values() for name in part.score_names]
        return list(dict.fromkeys(["loss", *from_parts, *super().names]))


class MixtureGeneration(PairsGeneration):
    def prompts(self, texts: Sequence[str], locations: Sequence[str]) -> list[Prompt]:
        _check_selected_task(self.features.config)
        return super().prompts(texts, locations)


SEQ2SEQ = Task(
    name="seq2seq",
    head="seq2seq",
    config=Seq2SeqConfig,
    features=MixtureFeatures,
    objective=MixtureObjective,
    scores=MixtureScores,
    generation=MixtureGeneration,
    default_model=FAMILIES["t5"].sizes["small"],
    default_length=512,
)


def mixing_rates(sizes: Mapping[str, int], config: Seq2SeqConfig) -> list[float]:
    """Rates that all tasks have are weights. If some have none, they share what the others leave of 1."""
    stated = {name: config.mixture[name].rate for name in sizes}
    fixed = {name: rate for name, rate in stated.items() if rate is not None}
    if len(fixed) == len(sizes):
        return [rate / sum(fixed.values()) for rate in fixed.values()]
    remainder = 1 - sum(fixed.values())
    require(
        remainder > 0,
        "The tasks' rates add up to 1 or more, which leaves none for those without. Give each one.",
    )
    free = {name: size for name, size in sizes.items() if name not in fixed}
    weights = {
        name: max((size / max(free.values())) ** (1 / config.temperature), 1e-12)
        for name, size in free.items()
    }
    shares = {name: remainder * weight / sum(weights.values()) for name, weight in weights.items()}
    rates = fixed | shares
    return [rates[name] for name in sizes]


def _check_mixture(config: Seq2SeqConfig, data: DataConfig) -> None:
    require(
        not data.paths + data.target_paths, "The tasks of a mixture name their own files. Leave out --data."
    )
    require(
        config.only is None,
        "task.only is for eval, predict and generate. Leave it out, or set others' rates to 0.",
    )
    require(config.trained_tasks, "Every task's rate is 0. Raise one.")
    _require_unset(config, _TEXT_SETTINGS, "in a mixture, whose tasks each have their own", prefix="task.")
    for name, part in config.mixture.items():
        if part.objective == "spans":
            unused = [*_TEXT_SETTINGS, "target_data", "eval_target_data"]
            _require_unset(part, unused, "for span corruption", prefix=f"task.mixture.{name}.")


def _check_selected_task(config: Seq2SeqConfig) -> None:
    if config.selected_task:
        _require_unset(config, _TEXT_SETTINGS, f"beside task.mixture.{config.selected_task}", prefix="task.")
    elif config.mixture:
        names = ", ".join(config.mixture)
        log.warning("No task's prefix or template is added. For that, --set task.only to one of %s.", names)


def _require_unset(config: Any, names: Sequence[str], where: str, *, prefix: str) -> None:
    defaults = type(config)()
    for name in names:
        require(
            getattr(config, name) == getattr(defaults, name),
            f"{prefix}{name} would do nothing {where}. Leave it out.",
        )
