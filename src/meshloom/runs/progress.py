"""Showing a run as it goes: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import datetime
import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rich import progress
from rich.console import Console

from meshloom.errors import StderrHandler, printable

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def showing(progress: bool | None) -> Iterator[bool]:
    """Whether a Python call shows its progress. If it does, and logging is not set up, so does the log."""
    console = Console(stderr=True)
    is_shown = console.is_terminal or console.is_jupyter if progress is None else progress
    logger = logging.getLogger("meshloom")
    if not is_shown or logger.hasHandlers() or logger.level:
        yield is_shown
        return
    handler = StderrHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield True
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


@contextlib.contextmanager
def training_display(*, steps: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields a function to call with each line of the run's logs."""
    console = Console(stderr=True)
    bar = progress.Progress(
        progress.BarColumn(bar_width=None),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        disable=not console.is_terminal or console.is_jupyter,  # There, a bar would need ipywidgets.
        redirect_stdout=False,
        refresh_per_second=4,
    )
    task = bar.add_task("compiling", total=steps)
    printed = -float("inf")

    def show(row: Mapping[str, Any]) -> None:
        nonlocal printed
        if "dataset" in row:
            print(describe_scores(row), file=sys.stderr)
            return
        if not bar.tasks[task].completed:  # The steps before a resume say nothing of the speed.
            bar.reset(task, completed=row["step"])
        bar.update(task, completed=row["step"])
        line = _describe_step(row, steps=steps, seconds_left=bar.tasks[task].time_remaining)
        bar.update(task, description=line)
        if bar.disable and (time.monotonic() - printed > _SECONDS_BETWEEN_LINES or row["step"] == steps):
            print(line, file=sys.stderr)
            printed = time.monotonic()

    with bar:
        yield show


@contextlib.contextmanager
def progress_callback() -> Iterator[Callable[[int, int | None], None]]:
    """Yields a function to call with how much is done, of how much. Work that is soon over shows nothing."""
    console = Console(stderr=True)
    printed = time.monotonic()
    bar = progress.Progress(
        console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    )
    task = bar.add_task("", total=None)

    def on_progress(done: int, total: int | None) -> None:
        nonlocal printed
        bar.update(task, completed=done, total=total, description="" if total else f"{done:,} records")
        if not bar.disable:
            bar.start()
        elif time.monotonic() - printed > 3 * _SECONDS_BETWEEN_LINES and done != total:
            print(f"{done / total:.0%} done" if total else f"{done:,} records done", file=sys.stderr)
            printed = time.monotonic()

    try:
        yield on_progress
    finally:
        if not bar.disable:
            bar.stop()


def describe_scores(row: Mapping[str, Any]) -> str:
    names = {"f1": f"f1 of {row['f1_class']!r}"} if row.get("f1_class") else {}
    figures = {names.get(name, name): value for name, value in row.items() if isinstance(value, float)}
    scores = printable("  ".join(f"{name} {value:.4f}" for name, value in figures.items()))
    return f"{printable(row['dataset'])} at step {row['step']:,}, {row['examples']:,} examples:  {scores}"


def _describe_step(row: Mapping[str, Any], *, steps: int, seconds_left: float | None) -> str:
    left = "" if seconds_left is None else f"  {datetime.timedelta(seconds=round(seconds_left))} left"
    speed = f"  {row['tokens_per_second']:,.0f} tokens/s" if row["tokens_per_second"] else ""
    loss = f"loss {row['loss']:.3f}"
    if row.get("reward_accuracy") is not None:
        loss += f"  reward accuracy {row['reward_accuracy']:.2f}  margin {row['reward_margin']:.3f}"
    if "average_loss" in row:
        loss += f"  average {row['average_loss']:.3f}  perplexity {row['average_perplexity']:,.1f}"
    return f"step {row['step']:,}/{steps:,}  {loss}{speed}{left}"
