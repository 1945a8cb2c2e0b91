"""Everything that describes a run. The path of a field, such as `optimizer.lr`, is its `--set` key."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self

from meshloom import settings
from meshloom.config.lora import LoraConfig
from meshloom.config.sections import CheckpointConfig, EvalConfig, ExecutionConfig, TrainConfig, by_name
from meshloom.config.tracking import TrackConfig
from meshloom.data.config import DataConfig
from meshloom.decode.config import DecodeConfig
from meshloom.errors import require, unknown
from meshloom.mesh.axes import rules_suit
from meshloom.models.config import ModelConfig
from meshloom.models.registry import FAMILIES, family_of, with_architecture
from meshloom.settings import BUILT_IN_ONLY, EXPORTED, FREE, INFERENCE, NOT_EXPORTED
from meshloom.tasks.registry import TASKS
from meshloom.tasks.toy import Toy
from meshloom.training.optimizers import OptimizerConfig

OWN = "own"
OWN_RECIPES = (OWN, "toy")
"""The recipe of a user's model."""


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    recipe: Annotated[str, EXPORTED]
    model: ModelConfig
    """Or if the model `is_own`, the dataclass that describes it."""
    data: Annotated[DataConfig, INFERENCE, BUILT_IN_ONLY]
    task: Annotated[Any, INFERENCE, EXPORTED]
    """The settings of the recipe's own task."""
    optimizer: OptimizerConfig
    train: TrainConfig
    lora: Annotated[LoraConfig, BUILT_IN_ONLY] = field(default_factory=LoraConfig)
    execution: ExecutionConfig = field(default_factory=ExecutionConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    decode: Annotated[DecodeConfig, INFERENCE, BUILT_IN_ONLY] = field(default_factory=DecodeConfig)
    track: TrackConfig = field(default_factory=TrackConfig)
    init: Annotated[str | None, BUILT_IN_ONLY] = None
    cache: Annotated[str | None, FREE, INFERENCE] = None
    out: Annotated[str | None, FREE] = None

    def __post_init__(self) -> None:
        require(
            not self.train.exact or self.checkpoint.dtype != "bfloat16",
            "A checkpoint in bfloat16 loses bits that an --exact run needs. Leave checkpoint.dtype out.",
        )
        require(
            not self.train.exact or self.execution.compile,
            "With execution.compile=false, a step rounds otherwise, so it cannot be --exact. Leave one out.",
        )
        if self.is_own:
            return
        task = TASKS[self.recipe]
        require(
            task.suits(family_of(self.model)),
            f"The recipe {self.recipe} is not for a {self.model.architecture}. "
            f"It takes {', '.join(task.families)}.",
        )
        limits_target = self.data.target_length and self.recipe != "rag"
        require(
            task.head == "seq2seq" or not (self.data.target_paths or limits_target or self.eval.target_data),
            f"The recipe {self.recipe} has no separate targets. Leave out --target-data and the like.",
        )

    @property
    def is_own(self) -> bool:
        """Whether it trains a model that is none of our families."""
        return self.recipe in OWN_RECIPES

    @property
    def has_data(self) -> bool:
        return bool(self.data.paths or getattr(self.task, "mixture", None))

    @property
    def wants_sample_data(self) -> bool:
        """Only for the size tiny, from random weights, so that a forgotten --data costs no real run."""
        is_new = not (self.is_own or self.init or self.has_data or self.data.target_paths)
        return is_new and self.model.layers <= 2 and self.model.embed <= 128

    @property
    def held_out(self) -> dict[str, DataConfig]:
        """How each held-out dataset is read."""
        targets = by_name(self.eval.target_data)
        return {
            name: replace(self.data, paths=tuple(paths), target_paths=tuple(targets.get(name, ())))
            for name, paths in self.eval.datasets.items()
        }

    @property
    def exports_best(self) -> bool:
        return self.checkpoint.export == "best" or (
            self.checkpoint.export == "auto" and bool(self.eval.patience)
        )

    def exported(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """Of some settings, those that a model needs in order to be used as it was trained."""
        generates = TASKS[self.recipe].head in ("lm", "seq2seq")

        def is_exported(key: str, value: Any) -> bool:
            traits = settings.traits(self, key)
            if EXPORTED not in traits or NOT_EXPORTED in traits:
                return False
            if key.startswith("decode."):
                return generates and value != getattr(DecodeConfig, key.removeprefix("decode."), None)
            return value is not None or key.startswith("task.")  # A task's None may differ from its default.

        return {key: value for key, value in chosen.items() if is_exported(key, value)}

    def override(self, changes: Mapping[str, Any]) -> Self:
        """A copy with dotted keys set. Steps and epochs replace each other, as do mesh and devices."""
        changes = dict(changes)
        require(
            changes.get("recipe", self.recipe) == self.recipe,
            f"These settings are for the recipe {changes.get('recipe')!r}, and not {self.recipe}.",
        )
        for pair in (("train.steps", "train.epochs"), ("execution.mesh", "execution.devices")):
            if any(key in changes for key in pair):
                changes = dict.fromkeys(pair) | changes
        if not rules_suit(self.execution.rules, str(changes.get("execution.mesh", self.execution.mesh))):
            changes = {"execution.rules": None} | changes
        if "train.batch" in changes:
            changes = {"train.batch_tokens": None} | changes
        if not self.is_own:
            model = with_architecture(self.model, str(changes.get("model.architecture")))
            if model is not self.model:
                return replace(self, model=model).override(changes)
            if model_keys := [key for key in changes if key.startswith("model.")]:
                _refuse_settings_of_other_families(self, model_keys)
        return settings.override(self, changes)


def _refuse_settings_of_other_families(config: RunConfig, keys: Iterable[str]) -> None:
    """To `settings.override` they are unknown, and it would offer whichever is spelt most alike."""
    own = settings.keys(config.model, prefix="model.")
    for key in keys:
        if key in own:
            continue
        suitable = TASKS[config.recipe].families
        having = [name for name in suitable if key in settings.keys(FAMILIES[name].defaults, prefix="model.")]
        require(
            not having,
            f"The architecture {config.model.architecture} has no setting {key}. "
            f"Leave it out, or take a model or a --size of one that has: {', '.join(having)}.",
        )


@dataclass(frozen=True)
class _NoTask:
    pass


def own_config(problem: Any, recipe: str = OWN) -> RunConfig:
    return RunConfig(
        recipe=recipe,
        model=problem,
        data=DataConfig(),
        task=_NoTask(),
        optimizer=OptimizerConfig(lr=1e-3, clip=None),
        train=TrainConfig(steps=1000),
    )


def blank_config(recipe: str) -> RunConfig:
    """With the defaults of each section, and none of the recipe's."""
    if recipe == "toy":
        return own_config(Toy(), recipe)
    if recipe not in TASKS:
        raise unknown("recipe", recipe, TASKS)
    return RunConfig(
        recipe=recipe,
        model=TASKS[recipe].default_model,
        data=DataConfig(),
        task=TASKS[recipe].config(),
        optimizer=OptimizerConfig(),
        train=TrainConfig(steps=1),
    )
