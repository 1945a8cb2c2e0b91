"""Parsing the arguments, and turning errors into exit statuses.

Each command imports what it needs when it runs, so that `--help` does not wait for JAX.
"""

import logging
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import tyro

from meshloom.cli.data import Count, Prepare, Preview
from meshloom.cli.demo import Demo
from meshloom.cli.terminal import Notices, printable
from meshloom.cli.train import Recipes, Train
from meshloom.errors import InputError, RunError

_Data = Annotated[
    Preview | Count | Prepare, tyro.conf.subcommand("data", description="Look at, count or prepare data.")
]
_COMMANDS: Any = Train | _Data | Recipes | Demo


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments == ["--version"]:
        from importlib.metadata import version

        print(f"meshloom {version('meshloom')}")
        return 0
    command = tyro.cli(
        _COMMANDS,
        args=arguments,
        prog="meshloom",
        description="Train Transformers on any mesh of devices, with the same run on each.",
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
    )
    logger = logging.getLogger("meshloom")
    logger.handlers, logger.propagate = [Notices()], False
    logger.setLevel(logging.INFO)
    try:
        command()
    except BrokenPipeError:  # As in `meshloom data preview | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (InputError, RunError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    return 0
