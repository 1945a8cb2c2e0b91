"""Everything that describes a run. The path of a field, such as `optimizer.lr`, is its `--set` key."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from meshloom import settings
from meshloom.data.corpus import DataConfig
from meshloom.data.encoding import detect_encoding, read_lines
from meshloom.data.jsonio import read_json_object
from meshloom.errors import InputError, require
from meshloom.mesh.layout import Layout
from meshloom.models.bert import BertConfig
from meshloom.nn.context import Remat
from meshloom.tasks.pretraining.masking import PretrainingConfig
from meshloom.training.optimizers import OptimizerConfig

FORMAT = 1
MAX_BATCH = 1 << 20
MAX_STEPS = 2**31 - 1
RECORDED = ("format", "versions", "fingerprints")  # What config.json holds besides the settings.


def _check_counts(section: str, config: Any, **limits: int) -> None:
    for name, limit in limits.items():
        value = getattr(config, name)
        require(
            value is None or 1 <= value <= limit,
            f"{section}.{name} is {value}. It must be from 1 to {limit:,}.",
        )


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    steps: int | None = None
    epochs: float | None = None
    batch: int = 32
    """Over all devices, so that the mesh cannot change the run."""
    seed: int = 0
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"

    def __post_init__(self) -> None:
        require(
            (self.steps is None) != (self.epochs is None), "Give one of --steps and --epochs, and not both."
        )
        require(self.epochs is None or self.epochs > 0, f"train.epochs is {self.epochs}. It must be above 0.")
        require(0 <= self.seed < 2**32, f"train.seed is {self.seed}. It must be from 0 to {2**32 - 1}.")
        _check_counts("train", self, steps=MAX_STEPS, batch=MAX_BATCH)


@dataclass(frozen=True, kw_only=True)
class ExecutionConfig:
    """How the steps are computed. None of it changes the run."""

    mesh: str | None = None
    devices: int | None = None
    microbatches: int = 1
    steps_per_dispatch: int = 1
    remat: Remat = "none"
    packing: bool = True
    deterministic: bool = False
    compile: bool = True
    profile: str | None = None
    """The steps to trace, as FIRST-LAST."""

    def __post_init__(self) -> None:
        _check_counts("execution", self, microbatches=MAX_BATCH, steps_per_dispatch=1000)
        Layout(self.mesh, self.devices)
        require(
            self.profile is None or self.profiled,
            f"execution.profile is {self.profile!r}. Give the first and last step to trace, as in 10-12.",
        )

    @property
    def profiled(self) -> range:
        match = re.fullmatch(r"([1-9][0-9]{0,9})(?:[-:]([0-9]{1,10}))?", self.profile or "")
        return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)


@dataclass(frozen=True, kw_only=True)
class EvalConfig:
    data: tuple[str, ...] = ()
    """Each is PATH or NAME=PATH."""
    every: int | None = None
    batch: int | None = None
    max_examples: int | None = None
    at_start: bool = False

    def __post_init__(self) -> None:
        _check_counts("eval", self, every=MAX_STEPS, batch=MAX_BATCH, max_examples=2**53)

    @property
    def datasets(self) -> dict[str, list[str]]:
        """The paths under each name. Those without one make up the dataset "eval"."""
        datasets: dict[str, list[str]] = {}
        for entry in self.data:
            named = re.fullmatch(r"(\w[\w.-]*)=(.*)", entry)
            name, path = named.groups() if named and not Path(entry).exists() else ("eval", entry)
            datasets.setdefault(name, []).append(path)
        return datasets


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    recipe: str
    model: BertConfig
    data: DataConfig
    task: PretrainingConfig
    optimizer: OptimizerConfig
    train: TrainConfig
    execution: ExecutionConfig = field(default_factory=ExecutionConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    cache: str | None = None
    out: str | None = None

    def override(self, changes: Mapping[str, Any]) -> Self:
        """A copy with dotted keys set. A length in steps replaces one in epochs, and the other way round."""
        changes = dict(changes)
        require(
            changes.get("recipe", self.recipe) == self.recipe,
            f"These settings are for the recipe {changes.get('recipe')!r}, and not {self.recipe}.",
        )
        if "train.steps" in changes or "train.epochs" in changes:
            changes = {"train.steps": None, "train.epochs": None} | changes
        return settings.override(self, changes)


def read_settings(path: Path) -> dict[str, Any]:
    """The dotted keys in a TOML file, or in a run's config.json."""
    require(path.is_file(), f"{path}: no such file. Give --config a TOML file, or a run's config.json.")
    text = "\n".join(line for _, line in read_lines(path, detect_encoding(path)))
    if text.lstrip().startswith("{"):
        tree = read_json_object(path)
    else:
        try:
            tree = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}: not valid TOML: {error}. Repair that line.") from None
    require(
        tree.get("format", FORMAT) == FORMAT,
        f"{path}: a run of format {tree.get('format')}, where {FORMAT} is known. Upgrade meshloom.",
    )
    return settings.flatten({key: value for key, value in tree.items() if key not in RECORDED})
