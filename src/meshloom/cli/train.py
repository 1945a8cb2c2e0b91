"""`meshloom train` and `meshloom recipes`."""

import json
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import Positional, UseAppendAction, arg

from meshloom.cli.terminal import Json, Settings, printable
from meshloom.errors import unknown
from meshloom.settings import parse_assignments

if TYPE_CHECKING:
    from meshloom.runs.config import RunConfig
    from meshloom.runs.run import Result

# Appending, so that a second --data adds to the first and does not silently replace it.
_Paths = UseAppendAction[tuple[tuple[str, ...], ...]]


@dataclass(frozen=True)
class Train:
    """Train a model. An option that is left out takes the recipe's default."""

    recipe: Annotated[Positional[str], arg(metavar="RECIPE")]
    """A name from `meshloom recipes`."""
    data: Annotated[_Paths, arg(metavar="PATH...")] = ()
    """Text, JSON Lines or TFRecords, as files, globs or folders; or a prepared store."""
    eval_data: Annotated[_Paths, arg(metavar="[NAME=]PATH...")] = ()
    """Held-out data. Each name is scored separately."""
    size: Annotated[str | None, arg(metavar="NAME")] = None
    """tiny, small, medium, base or large, or the path of a bert_config.json."""
    tokenizer: Annotated[str | None, arg(metavar="MODEL")] = None
    """A hub name, folder, tokenizer.json or vocab.txt. Without it, one is trained on the data."""
    length: int | None = None
    """The most tokens in an example."""
    steps: int | None = None
    """The length of the run in optimizer steps."""
    epochs: float | None = None
    """The length of the run in passes over the data."""
    batch: int | None = None
    """Examples in one optimizer step, over all devices."""
    lr: float | None = None
    """The peak learning rate."""
    optimizer: Annotated[str | None, arg(metavar="NAME")] = None
    """adamw, adam, lamb, adafactor or sgd."""
    dtype: Annotated[str | None, arg(metavar="NAME")] = None
    """What to compute in: float32, or bfloat16, which is the default on accelerators."""
    seed: int | None = None
    """Decides the first weights, the order of examples, the masks and the dropout."""
    eval_every: Annotated[int | None, arg(metavar="STEPS")] = None
    """How often to evaluate, besides at the end."""
    mesh: Annotated[str | None, arg(metavar="AXIS=N,...")] = None
    """Sizes of data, fsdp and tensor, as in data=2,tensor=2. Without it, all devices do data parallelism."""
    devices: int | None = None
    """Without an accelerator, how many virtual devices to make."""
    microbatches: int | None = None
    """Cut each step into this many passes, to save memory."""
    deterministic: bool = False
    """Make a run on GPUs repeat bit for bit, at some cost in speed."""
    cache: Annotated[str | None, arg(metavar="DIR")] = None
    """Where tokenised data and compiled programs are kept. The default is ~/.cache/meshloom."""
    out: Annotated[str | None, arg(metavar="DIR")] = None
    """The run directory. The default is runs/RECIPE-TIMESTAMP."""
    config: Annotated[str | None, arg(metavar="FILE")] = None
    """Settings from a TOML file, or from a run's config.json."""
    set: Settings = ()
    print_config: bool = False
    """Print the settings as JSON, and stop."""
    json: Json = False

    def __call__(self) -> None:
        from meshloom.data.jsonio import strict_json
        from meshloom.runs.job import describe

        if self.recipe not in (recipes := _recipes()):
            raise unknown("recipe", self.recipe, recipes)
        config = recipes[self.recipe](**self._options())
        if self.print_config:
            print(strict_json(describe(config), indent=2))
            return
        result = run_with_progress(config)
        if self.json:
            print(strict_json({"out": str(result.out), **result.metrics, "eval": result.scores}))
        else:
            print_whereabouts(result)

    def _options(self) -> dict[str, Any]:
        options = {
            f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) is not f.default
        }
        for name in ("recipe", "print_config", "json"):
            options.pop(name, None)
        for name in ("data", "eval_data"):
            options[name] = [path for paths in getattr(self, name) for path in paths] or None
        return options | {"set": parse_assignments(self.set)}


@dataclass(frozen=True)
class Recipes:
    """List the jobs that `train` can do."""

    json: Json = False

    def __call__(self) -> None:
        summaries = {name: (recipe.__doc__ or "").partition("\n")[0] for name, recipe in _recipes().items()}
        if self.json:
            print(json.dumps([{"name": name, "summary": summary} for name, summary in summaries.items()]))
        else:
            print("\n".join(f"{name:<16}{summary}" for name, summary in summaries.items()))


def run_with_progress(config: "RunConfig") -> "Result":
    from meshloom.cli.progress import follow
    from meshloom.runs.run import Run

    run = Run(config)
    follow(run.progress(), done=int(run.state.step), steps=run.job.steps)
    return run.result()


def print_whereabouts(result: "Result") -> None:
    print(printable(f"The run is in {result.out}, and the model in {result.out / 'export'}."))


def _recipes() -> dict[str, Callable[..., "RunConfig"]]:
    from meshloom import recipes

    return {name.replace("_", "-"): getattr(recipes, name) for name in recipes.__all__}
