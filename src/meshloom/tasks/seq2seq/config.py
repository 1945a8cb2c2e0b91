"""The settings of the three tasks."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from meshloom import settings
from meshloom.errors import require, unknown
from meshloom.settings import ADJUSTABLE, FREE, NOT_EXPORTED
from meshloom.tasks.shared.user_code import is_function

METRICS = {
    "bleu": ("bleu",),
    "rouge": ("rouge_l", "rouge_1", "rouge_2"),
    "accuracy": ("accuracy",),
    "exact_match": ("exact_match",),
    "f1": ("f1",),
}
"""Each with the scores that it gives."""


@dataclass(frozen=True, kw_only=True)
class LossConfig:
    label_smoothing: Annotated[float, ADJUSTABLE] = 0.0
    z_loss: Annotated[float, ADJUSTABLE] = 0.0

    def __post_init__(self) -> None:
        smoothing = self.label_smoothing
        require(
            0 <= smoothing < 1, f"task.label_smoothing is {smoothing}. It must be at least 0, and below 1."
        )
        require(self.z_loss >= 0, f"task.z_loss is {self.z_loss}. It must be 0 or more.")


@dataclass(frozen=True, kw_only=True)
class SpansConfig(LossConfig):
    noise_density: float = 0.15
    mean_span: float = 3.0

    def __post_init__(self) -> None:
        super().__post_init__()
        density = self.noise_density
        require(0 < density < 1, f"task.noise_density is {density}. It must be above 0, and below 1.")
        require(self.mean_span >= 1, f"task.mean_span is {self.mean_span}. It must be 1 or more.")


@dataclass(frozen=True, kw_only=True)
class TextConfig:
    """How records become pairs of texts, and how what the model generates is scored."""

    prefix: str = ""
    template: str | None = None
    target_template: str | None = None
    classes: tuple[str, ...] = settings.words(())
    """The words for the targets 0, 1 and so on."""
    preprocess: Annotated[str | None, FREE] = None
    postprocess: Annotated[str | None, FREE] = None
    metrics: Annotated[tuple[str, ...], FREE] = settings.words(("exact_match", "f1", "rouge", "bleu"))
    bleu_lowercase: Annotated[bool, FREE] = False
    bleu_tokenizer: Annotated[Literal["13a", "intl", "zh", "char", "none"], FREE] = "13a"

    def __post_init__(self) -> None:
        for name in ("preprocess", "postprocess"):
            value = getattr(self, name)
            require(
                value is None or is_function(value),
                f"{name} is {value!r}. Write it as FILE.py:NAME or MODULE:NAME.",
            )
        for metric in self.metrics:
            if not is_function(metric) and metric_named(metric) is None:
                raise unknown("metric", metric, [*METRICS, "FILE.py:NAME"])
        require(
            len(set(self.classes)) == len(self.classes), "classes repeats a word. Give each class its own."
        )

    @property
    def score_names(self) -> list[str]:
        names: list[str] = []
        for metric in self.metrics:
            builtin = metric_named(metric)
            names += METRICS[builtin] if builtin else [metric.rpartition(":")[2]]
        return names


def metric_named(name: str) -> str | None:
    normalized = re.sub(r"[ -]", "_", name.lower())
    return next((metric for metric, scores in METRICS.items() if normalized in (metric, *scores)), None)


@dataclass(frozen=True, kw_only=True)
class PairsConfig(TextConfig, LossConfig):
    overlong: Literal["truncate", "drop"] = "truncate"
    """In training. An evaluation always truncates, so that it scores every record."""

    needs_both_sides: ClassVar[bool] = False
    """Whether a pair with one empty side is a fault of the data, and not an example."""

    def __post_init__(self) -> None:
        TextConfig.__post_init__(self)
        LossConfig.__post_init__(self)

    def text_config(self, part: str | None) -> TextConfig:
        """Of one task of a mixture, or with None, of data from elsewhere."""
        return self


@dataclass(frozen=True, kw_only=True)
class TranslateConfig(PairsConfig):
    metrics: Annotated[tuple[str, ...], FREE] = settings.words(("bleu",))

    needs_both_sides: ClassVar[bool] = True


@dataclass(frozen=True, kw_only=True)
class Part(TextConfig):
    """One task of a mixture."""

    data: Annotated[tuple[str, ...], FREE, NOT_EXPORTED] = ()
    target_data: Annotated[tuple[str, ...], FREE, NOT_EXPORTED] = ()
    eval_data: Annotated[tuple[str, ...], FREE, NOT_EXPORTED] = ()
    eval_target_data: Annotated[tuple[str, ...], FREE, NOT_EXPORTED] = ()
    objective: Literal["pairs", "spans"] = "pairs"
    rate: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.rate is None or self.rate >= 0, f"rate is {self.rate}. It must be 0 or more.")


@dataclass(frozen=True, kw_only=True)
class Seq2SeqConfig(PairsConfig, SpansConfig):
    mixture: Mapping[str, Part] = settings.sections(Part)
    temperature: float = 1.0
    """Tasks without a rate are drawn in proportion to their sizes, to the power of one over this."""
    only: str | None = None
    """For eval, predict and generate: the task of the mixture that the data belongs to."""

    def __post_init__(self) -> None:
        PairsConfig.__post_init__(self)
        SpansConfig.__post_init__(self)
        require(self.temperature > 0, f"task.temperature is {self.temperature}. It must be above 0.")
        for name in self.mixture:
            require(
                re.fullmatch(r"\w[\w-]*", name), f"A task is called {name!r}. Use letters, digits, _ and -."
            )
        if self.only is not None and self.only not in self.mixture:
            raise unknown("task.only", self.only, self.mixture or ["none"])

    @property
    def selected_task(self) -> str | None:
        """The task of data that is given outside the mixture's own files."""
        return next(iter(self.mixture)) if len(self.mixture) == 1 else self.only

    @property
    def trained_tasks(self) -> dict[str, Part]:
        """Those whose rate is not 0."""
        return {name: part for name, part in self.mixture.items() if part.rate != 0}

    def text_config(self, part: str | None) -> TextConfig:
        name = part or self.selected_task
        return self.mixture[name] if name else self
