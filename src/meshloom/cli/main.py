"""Parsing the arguments, and turning errors into exit statuses.

Each command imports what it needs when it runs, so that `--help` does not wait for JAX.
"""

import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import tyro
from tyro.conf import Positional

from meshloom.cli.aborts import fail_on_abort
from meshloom.cli.commands.chat import Chat
from meshloom.cli.commands.data import Count, Prepare, Preview
from meshloom.cli.commands.demo import Demo
from meshloom.cli.commands.doctor import Doctor
from meshloom.cli.commands.index import Index
from meshloom.cli.commands.inference import Eval, Generate
from meshloom.cli.commands.launch import Launch
from meshloom.cli.commands.planning import Explain, Plan
from meshloom.cli.commands.predict import Predict
from meshloom.cli.commands.report import Report
from meshloom.cli.commands.status import Status
from meshloom.cli.commands.train import Export, Recipes, Resume, Train
from meshloom.cli.commands.verify import Verify
from meshloom.cli.job_flags import all_recipes
from meshloom.cli.mistakes import refuse_left_over, require_command
from meshloom.errors import InputError, RunError, StderrHandler, Stopped
from meshloom.mesh.cluster import detect_cluster
from meshloom.storage.paths import is_store_failure


@dataclass(frozen=True)
class Completion:
    """Print a script that completes commands and flags. docs/command-line.md says where it goes."""

    shell: Positional[Literal["bash", "zsh", "fish"]]

    def __call__(self) -> None:
        parse(["--tyro-write-completion", self.shell, "-"])


_Data = Annotated[
    Preview | Count | Prepare, tyro.conf.subcommand("data", description="Look at, count or prepare data.")
]
COMMANDS: Any = (
    Train
    | Resume
    | Eval
    | Predict
    | Generate
    | Chat
    | Export
    | Verify
    | Explain
    | Plan
    | Doctor
    | Index
    | _Data
    | Launch
    | Status
    | Report
    | Recipes
    | Demo
    | Completion
)


def parse(arguments: Sequence[str]) -> Any:
    require_command(arguments, COMMANDS)
    command, left_over = tyro.cli(
        COMMANDS,
        args=arguments,
        prog="meshloom",
        description="Train Transformers on any mesh of devices, with the same run on each.",
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
        return_unknown_args=True,  # tyro's own message would offer the flags of every command.
    )
    refuse_left_over(left_over, command)
    return command


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments == ["--version"]:
        from meshloom.jobs.versions import library_version

        print(f"meshloom {library_version('meshloom')}")
        return 0
    if arguments[:1] == ["train"] and {"-h", "--help"} & set(arguments[2:]) and arguments[1] in all_recipes():
        from meshloom.cli.recipe_help import recipe_help

        print(recipe_help(arguments[1]))
        return 0
    logger = logging.getLogger("meshloom")
    logger.handlers = [StderrHandler()]
    logger.propagate = False
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs, at length, what it then raises.
    logging.getLogger("huggingface_hub.file_download").setLevel(logging.ERROR)  # As does a cut download.
    try:
        command = parse(arguments)
        if cluster := detect_cluster():
            fail_on_abort()
        is_leader = not (cluster and cluster.rank)
        logger.setLevel(logging.INFO if is_leader else logging.ERROR)  # The others would only repeat it.
        return command() or 0
    except BrokenPipeError:  # As in `meshloom data preview | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Stopped as stopped:
        logger.info("%s", stopped)
        return 75
    except KeyboardInterrupt:
        logger.error("Interrupted.")
        return 130
    except Exception as error:
        if not isinstance(error, InputError | RunError | OSError) and not is_store_failure(error):
            raise
        logger.error("%s", error)
        return 2 if isinstance(error, InputError) else 1
