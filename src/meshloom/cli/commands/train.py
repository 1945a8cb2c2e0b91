"""`meshloom train`, `resume`, `export` and `recipes`."""

import json
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from tyro.conf import Positional, arg

from meshloom.cli.job_flags import JobFlags, all_recipes, given_settings
from meshloom.cli.scores import class_lines
from meshloom.cli.terminal import ExecutionFlags, Json
from meshloom.errors import printable

if TYPE_CHECKING:
    from meshloom.runs.result import Result


@dataclass(frozen=True, kw_only=True)
class _RunFlags(ExecutionFlags):
    """What `train` and `resume` share."""

    stop_after: Annotated[str | None, arg(metavar="STEPS|DURATION")] = None
    """Save and exit once this step is done, or after this long. The schedule stays as it is."""

    def show(self, result: "Result") -> None:
        from meshloom.mesh import processes
        from meshloom.storage.json_files import strict_json

        if processes.rank() == 0:
            summary = {
                "out": str(result.out),
                "status": result.status,
                **result.metrics,
                "eval": result.scores,
            }
            for scores in result.scores.values() if result.status == "finished" else ():
                sys.stderr.writelines(f"{line}\n" for line in class_lines(scores))
            print(strict_json(summary) if self.json else whereabouts(result))


@dataclass(frozen=True, kw_only=True)
class Train(_RunFlags, JobFlags):
    """Train a model, or go on with the run in --out. `train RECIPE --help` describes a recipe."""

    out: Annotated[str | None, arg(metavar="DIR")] = None
    """The run directory. The default is runs/RECIPE-TIMESTAMP."""
    print_config: bool = False
    """Print the settings as JSON, and stop."""

    def __call__(self) -> None:
        from meshloom.rundir.formats import describe
        from meshloom.runs.run import Run
        from meshloom.storage.json_files import strict_json

        config = self.resolved()
        if self.print_config:
            print(strict_json(describe(config), indent=2))
        else:
            self.show(Run(config, stop_after=self.stop_after).complete(progress=True))


@dataclass(frozen=True, kw_only=True)
class Resume(_RunFlags):
    """Go on with a run from its last checkpoint, on any mesh. Changed settings apply from that step."""

    directory: Annotated[Positional[str], arg(metavar="DIR")]
    """The run. DIR@STEP goes back to that checkpoint, and deletes the later ones."""
    steps: int | None = None
    """A new length for the run, which may extend a finished one."""

    def __call__(self) -> None:
        from meshloom.runs.run import Run

        settings = given_settings(self)
        self.show(Run.resumed(self.directory, settings, stop_after=self.stop_after).complete(progress=True))


@dataclass(frozen=True)
class Export:
    """Write a run's checkpoint, or any model, as a Hugging Face folder."""

    model: Annotated[Positional[str], arg(metavar="MODEL")]
    """DIR for a run's latest step, DIR@STEP or DIR@best; a hub name, a folder or an old checkpoint."""
    out: Annotated[str, arg(metavar="DIR")]
    """A new folder."""
    encoder_only: bool = False
    """Leave the head out, for AutoModel."""
    adapter: bool = False
    """Of a run with LoRA, write only the adapter, for PEFT. Otherwise it is merged into its base."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """Of the weights as they are stored."""
    shard_mb: float = 2000
    """The most megabytes of weights in one file. A larger model is written as shards, with an index."""
    json: Json = False

    def __call__(self) -> None:
        from meshloom.inference.export import export

        export(
            self.model,
            self.out,
            encoder_only=self.encoder_only,
            adapter=self.adapter,
            dtype=self.dtype,
            shard_mb=self.shard_mb,
        )
        print(json.dumps({"out": self.out}) if self.json else printable(f"The model is in {self.out}."))


@dataclass(frozen=True)
class Recipes:
    """List the jobs that `train` can do."""

    json: Json = False

    def __call__(self) -> None:
        summaries = {
            name: (recipe.__doc__ or "").partition("\n")[0] for name, recipe in all_recipes().items()
        }
        if self.json:
            print(json.dumps([{"name": name, "summary": summary} for name, summary in summaries.items()]))
        else:
            print("\n".join(f"{name:<16}{summary}" for name, summary in summaries.items()))


def whereabouts(result: "Result") -> str:
    from meshloom.runs.result import resume_command

    if result.status == "paused":
        step = int(result.state.step)
        return printable(f"Paused after step {step:,}. Go on with: {resume_command(result.out)}")
    adapter = f" Its adapter is in {result.out / 'adapter'}." if (result.out / "adapter").exists() else ""
    return printable(f"The run is in {result.out}, and the model in {result.out / 'export'}.{adapter}")
