"""The settings of `classify`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from meshloom.errors import require
from meshloom.models.config import Head
from meshloom.settings import DECIDED_ONCE, FREE, NOT_EXPORTED, words
from meshloom.tasks.shared.labels import LabelConfig


@dataclass(frozen=True, kw_only=True)
class ClassifyConfig(LabelConfig):
    regression: Annotated[bool | None, NOT_EXPORTED] = None
    multi_label: Annotated[Literal["auto"] | bool, NOT_EXPORTED, DECIDED_ONCE] = "auto"
    pairs: Annotated[bool | None, FREE] = None
    label_columns: Annotated[tuple[str, ...], FREE] = words(())
    multi_hot: Annotated[bool, FREE, NOT_EXPORTED] = False
    """Whether a list has a 0 or a 1 for each label, and not the labels themselves."""
    threshold: Annotated[float, FREE] = 0.5
    top_k: Annotated[int | None, FREE] = None
    standardize: Annotated[Literal["auto"] | bool, NOT_EXPORTED, DECIDED_ONCE] = "auto"
    target_mean: tuple[float, ...] = ()
    target_scale: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not (self.regression and self.is_multi_label), "Give one of task.regression and task.multi_label."
        )
        require(
            len(self.label_names) != 1 or self.regression is not False or self.is_multi_label,
            "task.labels must name two or more classes, or with task.regression, nothing.",
        )
        require(0 < self.threshold < 1, f"task.threshold is {self.threshold}. It must be between 0 and 1.")
        require(self.top_k is None or self.top_k > 0, f"task.top_k is {self.top_k}. It must be 1 or more.")
        require(
            len(self.target_mean) == len(self.target_scale) and min(self.target_scale, default=1) > 0,
            "task.target_mean and task.target_scale need a number for each output, and the scales above 0.",
        )

    @property
    def is_multi_label(self) -> bool:
        return self.multi_label is True

    @property
    def is_regression(self) -> bool:
        return bool(self.regression) or (len(self.label_names) == 1 and not self.is_multi_label)

    @property
    def head(self) -> Head:
        return Head(
            "classify",
            self.label_names,
            multi_label=self.is_multi_label,
            several_outputs=self.is_regression and len(self.label_names) > 1,
            mean=self.target_mean,
            scale=self.target_scale,
        )
