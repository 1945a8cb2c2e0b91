"""The task of `seq2seq`: one set of pairs, or several tasks that are drawn at their rates."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Self

from meshloom.data.corpus import Corpus, DataConfig
from meshloom.data.order import Share
from meshloom.errors import InputError, require, unknown
from meshloom.models.encoder_decoder import EncoderDecoder
from meshloom.models.heads import Head
from meshloom.nn.context import Context
from meshloom.readers.tables import Table
from meshloom.storage.checksums import fingerprint
from meshloom.storage.paths import absolute
from meshloom.tasks.seq2seq.config import Part, Seq2SeqConfig, Wording
from meshloom.tasks.seq2seq.pairs import PairsTask
from meshloom.tasks.seq2seq.rows import PairRows, Source
from meshloom.tasks.seq2seq.texts import is_guessed, read_table
from meshloom.tasks.task import Dataset, Raw, Rows
from meshloom.tokenization.tokenizer import Tokenizer
from meshloom.training.metrics import Count, Metrics

log = logging.getLogger(__name__)

_WORDING = [each.name for each in fields(Wording)]
_PATHS = ("data", "target_data", "eval_data", "eval_target_data")


class Seq2Seq(PairsTask[Seq2SeqConfig]):
    Config = Seq2SeqConfig

    @classmethod
    def open_job(
        cls, config: Seq2SeqConfig, data: DataConfig, held_out: Mapping[str, DataConfig], *, cache: Path
    ) -> tuple[Raw, dict[str, Raw]]:
        if not config.mixture:
            _unset(config, ("temperature", "noise_density", "mean_span"), "without a mixture", prefix="task.")
            return super().open_job(config, data, held_out, cache=cache)
        _check(config, data)
        raw = {
            name: _open(name, part, replace(data, paths=part.data, target_paths=part.target_data), cache)
            for name, part in config.mixture.items()
            if part.rate != 0
        }
        return raw, cls.open_held_out(config, data, held_out, cache=cache)

    @classmethod
    def open_held_out(
        cls, config: Seq2SeqConfig, data: DataConfig, held_out: Mapping[str, DataConfig], *, cache: Path
    ) -> dict[str, Raw]:
        if not config.mixture:
            return super().open_held_out(config, data, held_out, cache=cache)
        own = {
            name: replace(data, paths=part.eval_data, target_paths=part.eval_target_data)
            for name, part in config.mixture.items()
            if part.eval_data
        }
        for name in held_out:
            if name not in config.mixture:
                raise InputError(
                    f"In a mixture, --eval-data is TASK=PATH. {unknown('task', name, config.mixture)}"
                )
        return {
            name: {name: _open(name, config.mixture[name], each, cache)}
            for name, each in {**own, **held_out}.items()
        }

    @classmethod
    def all_texts(cls, raw: Raw, data: DataConfig, config: Any) -> Iterable[str]:
        texts_of = super().all_texts
        if not isinstance(raw, Mapping):
            return texts_of(raw, data, config)
        return itertools.chain.from_iterable(
            texts_of(each, data, config.mixture[name]) for name, each in raw.items()
        )

    @classmethod
    def adapt(cls, tokenizer: Tokenizer, config: Seq2SeqConfig) -> Tokenizer:
        corrupts = any(part.objective == "spans" for part in config.mixture.values())
        return tokenizer.with_sentinels() if corrupts else tokenizer

    def settled(self, raw: Raw, head: Head | None) -> Self:
        if not self.config.mixture:
            return super().settled(raw, head)
        mixture = {
            name: replace(part, **{key: tuple(map(absolute, getattr(part, key))) for key in _PATHS})  # type: ignore[arg-type]
            for name, part in self.config.mixture.items()
        }
        return self.with_config(replace(self.config, mixture=mixture))

    @property
    def score_names(self) -> Sequence[str]:
        of_parts = [name for part in self.config.mixture.values() for name in part.score_names]
        return list(dict.fromkeys(["loss", *of_parts, *super().score_names]))

    def wording(self, part: str | None) -> Wording:
        name = part or self._chosen
        return self.config.mixture[name] if name else self.config

    def open_to_score(self, paths: Sequence[str]) -> Raw:
        if not (name := self._chosen) or not paths:
            return super().open_to_score(paths)
        return {
            name: _open(name, self.config.mixture[name], replace(self.data, paths=tuple(paths)), self.cache)
        }

    def prompts(self, texts: Sequence[str], places: Sequence[str]) -> list[list[int]]:
        self._check_chosen()
        return super().prompts(texts, places)

    @property
    def _chosen(self) -> str | None:
        """The task that data from elsewhere belongs to."""
        names = list(self.config.mixture)
        return names[0] if len(names) == 1 else self.config.only

    def _check_chosen(self) -> None:
        if self._chosen:
            _unset(self.config, _WORDING, f"beside task.mixture.{self._chosen}", prefix="task.")
        elif self.config.mixture:
            names = ", ".join(self.config.mixture)
            log.warning(
                "No task's prefix or template is added. For that, --set task.only to one of %s.", names
            )

    def dataset(self, raw: Raw, *, labelled: bool = True) -> Dataset:
        if not isinstance(raw, Mapping):
            self._check_chosen()
            return super().dataset(raw, labelled=labelled)
        datasets = {name: self._of_part(name, each) for name, each in raw.items()}
        return self._mixed(datasets) if self.training else next(iter(datasets.values()))

    def forward(self, model: EncoderDecoder, rows: Rows, ctx: Context) -> tuple[Metrics, None]:
        metrics = dict(super().forward(model, rows, ctx)[0])
        if "parts" in rows:
            opens = (rows["segments"] > 0) & (rows["positions"] == 0)
            drawn = [name for name, part in self.config.mixture.items() if part.rate != 0]
            metrics |= {
                f"examples/{name}": Count((opens & (rows["parts"] == n)).sum())
                for n, name in enumerate(drawn)
            }
        return metrics, None

    def _of_part(self, name: str, raw: Corpus | Table) -> Dataset:
        if isinstance(raw, Corpus):
            return self._spans(raw, self.config)
        if is_guessed(first := raw.rows[0], self.data, self.wording(name)):
            raise first.error(
                f"either of {' and '.join(first.columns)} could be the source. Say which, with the "
                f"template and target_template of the task {name}."
            )
        return self._pairs(raw, name, labelled=True)

    def _mixed(self, datasets: Mapping[str, Dataset]) -> Dataset:
        sources = list[Source]()
        notes = Counter[str]()
        for name, dataset in datasets.items():
            assert isinstance(dataset.examples, PairRows)
            require(
                len(dataset.examples),
                f"The task {name} has no example to train on. Check its data and lengths.",
            )
            sources += dataset.examples.sources
            notes.update({f"of {name} {note}": count for note, count in dataset.notes.items()})
        examples = PairRows.of(*sources)
        sizes = {
            name: min(len(each.examples), self.data.max_examples or len(examples))
            for name, each in datasets.items()
        }
        rates = mixing_rates(sizes, self.config)
        shares = tuple(map(Share, examples.starts, sizes.values(), rates))
        summary = ", ".join(
            f"{name} ({dataset.summary}, drawn {rate:.1%} of the time)"
            for (name, dataset), rate in zip(datasets.items(), rates, strict=True)
        )
        named = [(name, dataset.fingerprint) for name, dataset in datasets.items()]
        return Dataset(examples, fingerprint(named), summary, notes=notes, shares=shares)


def mixing_rates(sizes: Mapping[str, int], config: Seq2SeqConfig) -> list[float]:
    """Rates that all tasks have are weights. If some have none, they share what the others leave of 1."""
    fixed = {name: rate for name in sizes if (rate := config.mixture[name].rate) is not None}
    if len(fixed) == len(sizes):
        return [rate / sum(fixed.values()) for rate in fixed.values()]
    left = 1 - sum(fixed.values())
    require(
        left > 0, "The tasks' rates add up to 1 or more, which leaves none for those without. Give each one."
    )
    free = {name: size for name, size in sizes.items() if name not in fixed}
    weights = {
        name: max((size / max(free.values())) ** (1 / config.temperature), 1e-12)
        for name, size in free.items()
    }
    return [fixed[name] if name in fixed else left * weights[name] / sum(weights.values()) for name in sizes]


def _check(config: Seq2SeqConfig, data: DataConfig) -> None:
    require(
        not data.paths + data.target_paths, "The tasks of a mixture name their own files. Leave out --data."
    )
    require(
        config.only is None,
        "task.only is for eval, predict and generate. Leave it out, or set others' rates to 0.",
    )
    require(any(part.rate != 0 for part in config.mixture.values()), "Every task's rate is 0. Raise one.")
    _unset(config, _WORDING, "in a mixture, whose tasks each have their own", prefix="task.")
    for name, part in config.mixture.items():
        if part.objective == "spans":
            unused = [*_WORDING, "target_data", "eval_target_data"]
            _unset(part, unused, "for span corruption", prefix=f"task.mixture.{name}.")


def _unset(config: Any, names: Sequence[str], where: str, *, prefix: str) -> None:
    blank = type(config)()
    for name in names:
        require(
            getattr(config, name) == getattr(blank, name),
            f"{prefix}{name} would do nothing {where}. Leave it out.",
        )


def _open(name: str, part: Part, data: DataConfig, cache: Path) -> Corpus | Table:
    require(data.paths, f"The task {name} has no files. Name them in task.mixture.{name}.data.")
    return (
        Corpus(data.paths, data, cache=cache)
        if part.objective == "spans"
        else read_table(data.paths, data, labelled=True)
    )
