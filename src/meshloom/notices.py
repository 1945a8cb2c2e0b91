"""Holding back the notices that meshloom logs, to drop them or show them later."""

import contextlib
import logging
import logging.handlers
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def held_notices() -> Iterator[list[logging.LogRecord]]:
    """Collects the warnings in a list and shows none, even in a process whose log level would drop them."""
    logger = logging.getLogger("meshloom")
    holder = logging.handlers.BufferingHandler(sys.maxsize)
    handlers, propagate, level = logger.handlers, logger.propagate, logger.level
    logger.handlers = [holder]
    logger.propagate = False
    logger.setLevel(logging.WARNING)
    try:
        yield holder.buffer
    finally:
        logger.handlers = handlers
        logger.propagate = propagate
        logger.setLevel(level)


@contextlib.contextmanager
def only_warnings() -> Iterator[None]:
    """Hides info messages, as of the trial jobs that `doctor` runs."""
    logger = logging.getLogger("meshloom")
    level = logger.level
    logger.setLevel(max(logger.getEffectiveLevel(), logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)
