"""What the commands share. Results go to standard output, and all else to standard error."""

import logging
import re
import sys
from typing import Annotated

import tyro

Json = Annotated[bool, tyro.conf.arg(help="Print one JSON document, and nothing else, on standard output.")]
Settings = Annotated[
    tyro.conf.UseAppendAction[tuple[str, ...]],
    tyro.conf.arg(metavar="KEY=VALUE", help="Any setting in docs/settings.md. May be repeated."),
]


def printable(text: str) -> str:
    """Text with its control characters spelt out, so that data cannot drive the terminal."""
    unsafe = "[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda match: ascii(match[0])[1:-1], text)


class Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = {logging.WARNING: "notice: ", logging.ERROR: "error: "}.get(record.levelno, "")
        sys.stderr.write(f"{prefix}{printable(record.getMessage())}\n")  # At once, as processes share it.
