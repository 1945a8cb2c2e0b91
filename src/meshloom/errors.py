"""The ways in which a job ends early, and the helpers that word them."""

import difflib
import importlib
import logging
import re
import sys
from collections.abc import Iterable
from typing import Any

# Other trainers' names for options that mean the same. No spelling check would lead from one to the other.
_OUR_OPTION = {
    "batch_size": "batch",
    "learning_rate": "lr",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "max_seq_length": "length",
    "model": "init",
    "model_name_or_path": "init",
    "dataset": "data",
    "train_file": "data",
    "validation_file": "eval_data",
    "output": "out",
    "output_dir": "out",
}


class InputError(ValueError):
    """A file, setting or mesh cannot be used. The message gives the place, the cause and the fix."""


class RunError(RuntimeError):
    """A job that started could not finish."""


class NotFiniteError(RunError):
    """A model's outputs are NaN or infinite, so whatever followed from them would be made up."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"The model's {what} is not finite. If its training diverged, use an earlier checkpoint, or "
            "train again with a lower learning rate. If it overflows float16, use --dtype float32."
        )


class Stopped(RunError):
    """A signal stopped the run, and it has saved a checkpoint to go on from."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def printable(text: str) -> str:
    """Text with its control characters spelt out, so that data cannot drive a terminal or a page."""
    unsafe = "[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda match: ascii(match[0])[1:-1], text)


def from_extra(module: str, *, extra: str, needed_for: str) -> Any:
    """A library that is installed only with one of the extras."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"{needed_for} needs an extra. Run pip install 'meshloom[{extra}]'.") from None


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not in `known`, which offers the nearest one or else all of them."""
    known = list(known)
    # People often leave out the section of a dotted key, or guess the wrong one.
    nearest = [option for option in known if option.rpartition(".")[2] == name.rpartition(".")[2]]
    nearest = nearest or difflib.get_close_matches(name.lower(), known, n=1)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {', '.join(known)}."
    return InputError(f"Unknown {kind} {name!r}. {advice}")


def unknown_option(name: str, known: Iterable[str]) -> InputError:
    """Likewise for a flag or a keyword, which may also be another trainer's name for one of ours."""

    def bare(option: str) -> str:
        return option.lstrip("-").replace("-", "_")

    known = list(known)
    for option in known:
        if bare(option) == _OUR_OPTION.get(bare(name)):
            return InputError(f"Unknown option {name!r}. Did you mean {option!r}?")
    return unknown("option", name, known)


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = {logging.WARNING: "notice: ", logging.ERROR: "error: "}.get(record.levelno, "")
        sys.stderr.write(f"{prefix}{printable(record.getMessage())}\n")  # At once, as processes share it.
