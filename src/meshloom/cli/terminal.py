"""What the commands share. Results go to standard output, and all else to standard error."""

from dataclasses import dataclass
from typing import Annotated

from tyro.conf import UseAppendAction, arg

Json = Annotated[bool, arg(help="Print one JSON document, and nothing else, on standard output.")]
Settings = Annotated[
    UseAppendAction[tuple[str, ...]],
    arg(metavar="KEY=VALUE", help="Any setting in docs/settings.md. May be repeated."),
]
# Appending, so that a second --data adds to the first and does not silently replace it.
Paths = UseAppendAction[tuple[tuple[str, ...], ...]]


@dataclass(frozen=True, kw_only=True)
class DeviceFlags:
    """The flags of every command that runs a model."""

    mesh: Annotated[str | None, arg(metavar="AXIS=N,...")] = None
    """Sizes of data, fsdp, tensor, sequence, stage and expert, as in data=2,tensor=2; or auto.

    By default, data.
    """
    rules: Annotated[str | None, arg(metavar="DIM=AXIS,...")] = None
    """Which axes split which dimensions, as in hidden_odd=all. The axes may have any names."""
    devices: int | None = None
    """Without an accelerator, how many virtual devices to make."""
    cache: Annotated[str | None, arg(metavar="DIR")] = None
    """Where tokenised data and compiled programs are kept. The default is ~/.cache/meshloom."""
    set: Settings = ()
    json: Json = False


@dataclass(frozen=True, kw_only=True)
class ExecutionFlags(DeviceFlags):
    microbatches: int | None = None
    """Cut each step into this many passes, to save memory."""
    deterministic: bool = False
    """Make a run on GPUs repeat bit for bit, at some cost in speed."""
