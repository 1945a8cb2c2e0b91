"""`meshloom train`, `resume`, `export` and `recipes`."""

import json
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import Positional, arg

from meshloom.cli.terminal import Json, Paths, Where, printable
from meshloom.errors import unknown
from meshloom.settings import parse_assignments

if TYPE_CHECKING:
    from meshloom.runs.config import RunConfig
    from meshloom.runs.run import Result, Run


@dataclass(frozen=True, kw_only=True)
class _Running(Where):
    """What `train` and `resume` share."""

    stop_after: Annotated[str | None, arg(metavar="STEPS|DURATION")] = None
    """Save and exit once this step is done, or after this long. The schedule stays as it is."""

    def given(self) -> dict[str, Any]:
        """The flags that were given and that stand for settings."""
        from meshloom.recipes.options import KEYS

        flags = {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}
        return {name: value for name, value in flags.items() if name in KEYS}

    def show(self, result: "Result") -> None:
        from meshloom.data.jsonio import strict_json
        from meshloom.mesh import processes

        if processes.rank() == 0:
            summary = {
                "out": str(result.out),
                "status": result.status,
                **result.metrics,
                "eval": result.scores,
            }
            print(strict_json(summary) if self.json else whereabouts(result))


@dataclass(frozen=True, kw_only=True)
class Train(_Running):
    """Train a model, or go on with the run in --out. Options left out take the recipe's defaults."""

    recipe: Annotated[Positional[str], arg(metavar="RECIPE")]
    """A name from `meshloom recipes`."""
    data: Annotated[Paths, arg(metavar="PATH...")] = ()
    """Files, globs, folders or a prepared store: text, CSV, TSV, JSON, Parquet, CoNLL or TFRecords."""
    eval_data: Annotated[Paths, arg(metavar="[NAME=]PATH...")] = ()
    """Held-out data. Each name is scored separately."""
    target_data: Annotated[Paths, arg(metavar="PATH...")] = ()
    """For an encoder-decoder: the targets, if --data is a text on each line or WMT's SGML."""
    eval_target_data: Annotated[Paths, arg(metavar="[NAME=]PATH...")] = ()
    """The same for --eval-data."""
    index: Annotated[str | None, arg(metavar="DIR")] = None
    """For rag: the passages, from `meshloom index`."""
    size: Annotated[str | None, arg(metavar="NAME")] = None
    """Start from random weights: a size such as tiny, small or base, or the path of a model's config.json."""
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
    optimizer: Annotated[str | None, arg(metavar="NAME")] = None
    """adamw, adam, lamb, adafactor or sgd."""
    dtype: Annotated[str | None, arg(metavar="NAME")] = None
    """What to compute in: float32, float16, or bfloat16, which is the default on accelerators."""
    seed: int | None = None
    """Decides the first weights, the order of examples, the masks and the dropout."""
    eval_every: Annotated[int | None, arg(metavar="STEPS")] = None
    """How often to evaluate, besides at the end."""
    checkpoint_every: Annotated[str | None, arg(metavar="STEPS|DURATION")] = None
    """How often to save, as in 500 or 10m, besides at the end."""
    out: Annotated[str | None, arg(metavar="DIR")] = None
    """The run directory. The default is runs/RECIPE-TIMESTAMP."""
    config: Annotated[str | None, arg(metavar="FILE")] = None
    """Settings from a TOML file, or from a run's config.json."""
    print_config: bool = False
    """Print the settings as JSON, and stop."""

    def __call__(self) -> None:
        from meshloom.data.jsonio import strict_json
        from meshloom.runs.job import describe
        from meshloom.runs.run import Run

        if self.recipe not in (recipes := _recipes()):
            raise unknown("recipe", self.recipe, recipes)
        options = self.given() | {
            "size": self.size,
            "config": self.config,
            "set": parse_assignments(self.set),
        }
        for name in ("data", "target_data", "eval_data", "eval_target_data"):
            options[name] = [path for paths in getattr(self, name) for path in paths] or None
        config = recipes[self.recipe](**options)
        if self.print_config:
            print(strict_json(describe(config), indent=2))
        else:
            self.show(with_progress(Run(config, stop_after=self.stop_after)))


@dataclass(frozen=True, kw_only=True)
class Resume(_Running):
    """Go on with a run from its last checkpoint, on any mesh. Changed settings apply from that step."""

    directory: Annotated[Positional[str], arg(metavar="DIR")]
    """The run. DIR@STEP goes back to that checkpoint, and deletes the later ones."""
    steps: int | None = None
    """A new length for the run, which may extend a finished one."""

    def __call__(self) -> None:
        from meshloom.recipes.options import KEYS
        from meshloom.runs.run import Run

        settings = {KEYS[name]: value for name, value in self.given().items()} | parse_assignments(self.set)
        self.show(with_progress(Run.resumed(self.directory, settings, stop_after=self.stop_after)))


@dataclass(frozen=True)
class Export:
    """Write a run's checkpoint, or any model, as a Hugging Face folder."""

    model: Annotated[Positional[str], arg(metavar="MODEL")]
    """DIR for a run's latest step, DIR@STEP or DIR@best; a hub name, a folder or an old checkpoint."""
    out: Annotated[str, arg(metavar="DIR")]
    """A new folder."""
    encoder_only: bool = False
    """Leave the head out, for AutoModel."""
    json: Json = False

    def __call__(self) -> None:
        from meshloom.runs.export import export

        export(self.model, self.out, encoder_only=self.encoder_only)
        print(json.dumps({"out": self.out}) if self.json else printable(f"The model is in {self.out}."))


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


def with_progress(run: "Run") -> "Result":
    from meshloom.cli.progress import follow
    from meshloom.mesh import processes

    if processes.rank() > 0:
        return run.complete()
    follow(run.progress(), steps=run.job.steps)
    return run.result()


def whereabouts(result: "Result") -> str:
    from meshloom.runs.run import resume_command

    if result.status == "paused":
        return printable(
            f"Paused after step {int(result.state.step):,}. Go on with: {resume_command(result.out)}"
        )
    return printable(f"The run is in {result.out}, and the model in {result.out / 'export'}.")


def _recipes() -> dict[str, Callable[..., "RunConfig"]]:
    from meshloom import recipes

    return {name.replace("_", "-"): getattr(recipes, name) for name in recipes.__all__}
