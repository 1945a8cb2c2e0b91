"""The flags that describe a job, for `train`, `verify`, `explain` and `plan`."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import Positional, arg

from meshloom.cli.terminal import ExecutionFlags, Paths
from meshloom.errors import unknown
from meshloom.settings import parse_assignments

if TYPE_CHECKING:
    from meshloom.config.run_config import RunConfig


@dataclass(frozen=True, kw_only=True)
class JobFlags(ExecutionFlags):
    recipe: Annotated[Positional[str], arg(metavar="RECIPE")]
    """A name from `meshloom recipes`."""
    data: Annotated[Paths, arg(metavar="PATH...")] = ()
    """Files, globs, folders or a prepared store: text, CSV, JSON, .xlsx, Parquet, CoNLL or TFRecords."""
    eval_data: Annotated[Paths, arg(metavar="[NAME=]PATH...")] = ()
    """Held-out data. Each name is scored separately."""
    eval_fraction: Annotated[float | None, arg(metavar="X")] = None
    """Hold out this part of --data, as in 0.1, with each class's share of it."""
    target_data: Annotated[Paths, arg(metavar="PATH...")] = ()
    """For an encoder-decoder: the targets, if --data is a text on each line or WMT's SGML."""
    eval_target_data: Annotated[Paths, arg(metavar="[NAME=]PATH...")] = ()
    """The same for --eval-data."""
    index: Annotated[str | None, arg(metavar="DIR")] = None
    """From `meshloom index`: rag's passages, or where embed and rerank mine hard negatives."""
    size: Annotated[str | None, arg(metavar="NAME")] = None
    """Start from random weights: a size such as tiny, base or llama-1b, or the path of a config.json."""
    init: Annotated[str | None, arg(metavar="MODEL")] = None
    """Start from a model's weights and tokenizer: a hub name, a folder, or a run (DIR[@STEP|@best])."""
    tokenizer: Annotated[str | None, arg(metavar="MODEL")] = None
    """A hub name, folder, tokenizer.json, vocab.txt or SentencePiece model. Or else one is trained."""
    length: int | None = None
    """The most tokens in an example, or in an encoder-decoder's source."""
    target_length: int | None = None
    """The most tokens in its target, or in an answer."""
    steps: int | None = None
    """The length of the run in optimizer steps."""
    epochs: float | None = None
    """The length of the run in passes over the data."""
    batch: int | None = None
    """Examples in one optimizer step, over all devices."""
    batch_tokens: int | None = None
    """In place of --batch: as many examples as have this many tokens, sources and targets together."""
    lr: float | None = None
    """The peak learning rate."""
    lora: Annotated[int | None, arg(metavar="RANK")] = None
    """Freeze the model, and train matrices of this rank, such as 16, beside its linear layers."""
    optimizer: Annotated[str | None, arg(metavar="NAME")] = None
    """adamw, adam, lamb, muon, adafactor or sgd."""
    dtype: Annotated[str | None, arg(metavar="NAME")] = None
    """What to compute in: float32, float16, or bfloat16, which is the default on accelerators."""
    seed: int | None = None
    """Decides the first weights, the order of examples, the masks and the dropout."""
    exact: bool = False
    """Give the same bits on any number of data-parallel devices and processes, and after any resume."""
    eval_every: Annotated[int | None, arg(metavar="STEPS")] = None
    """How often to evaluate, besides at the end."""
    checkpoint_every: Annotated[str | None, arg(metavar="STEPS|DURATION")] = None
    """How often to save, as in 500 or 10m, besides at the end."""
    config: Annotated[str | None, arg(metavar="FILE")] = None
    """Settings from a TOML file, or from a run's config.json."""

    def resolved(self, **changes: Any) -> "RunConfig":
        from meshloom.data.in_memory import SurelyPath

        recipes = all_recipes()
        if self.recipe not in recipes:
            raise unknown("recipe", self.recipe, recipes)
        options = given_flags(self)
        options |= {"size": self.size, "config": self.config, "set": parse_assignments(self.set)}
        for name in ("data", "target_data", "eval_data", "eval_target_data"):
            options[name] = [SurelyPath(path) for paths in getattr(self, name) for path in paths] or None
        return recipes[self.recipe](**options | changes)


def given_flags(command: ExecutionFlags) -> dict[str, Any]:
    """The flags that were given and that stand for settings."""
    from meshloom.recipes.options import KEYS

    values = {field: getattr(command, field.name) for field in fields(command) if field.name in KEYS}
    return {field.name: value for field, value in values.items() if value != field.default}


def given_settings(command: ExecutionFlags) -> dict[str, Any]:
    """The same by their dotted keys, and those of --set."""
    from meshloom.recipes.options import KEYS

    flags = {KEYS[name]: value for name, value in given_flags(command).items()}
    return flags | parse_assignments(command.set)


def all_recipes() -> dict[str, Callable[..., "RunConfig"]]:
    from meshloom import recipes

    return {name.replace("_", "-"): getattr(recipes, name) for name in recipes.__all__}
