"""Commands that go on with the same run when they are started again."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import tyro

from meshloom.cli.commands.train import Resume, Train

NextCommand = Callable[[], Sequence[str]]


@contextlib.contextmanager
def same_run(command: Sequence[str]) -> Iterator[NextCommand]:
    """Yields a function that gives the command for each start. Most can be repeated as they are."""
    parsed = None
    if command[0] in ("train", "resume"):
        parsed = tyro.cli(Train | Resume, args=command, prog="meshloom")
    if isinstance(parsed, Train) and not (parsed.out or parsed.resolved().out):
        with _new_directory(parsed.recipe) as out:
            yield lambda: [*command, "--out", out]
    elif isinstance(parsed, Resume):
        yield _going_back_once(command, parsed.directory)
    else:
        yield lambda: command


@contextlib.contextmanager
def _new_directory(recipe: str) -> Iterator[str]:
    """Each start would otherwise make its own."""
    from meshloom.runs.start import new_directory

    path = new_directory(recipe).path
    yield str(path)
    with contextlib.suppress(OSError):  # It is empty only if the run never began.
        path.rmdir()


def _going_back_once(command: Sequence[str], name: str) -> NextCommand:
    """DIR@STEP becomes DIR once the checkpoints after that step are gone. A start may fail before that."""
    from meshloom.rundir.directory import RunDirectory

    directory = RunDirectory.named(name)
    if not directory.which:
        return lambda: command
    checkpoints = directory.checkpoints
    chosen = checkpoints.choose(directory.which, metric=directory.config.checkpoint.best)

    def saved_later() -> set[tuple[int, float]]:
        """With their times, as the run may since have saved the same steps anew."""
        return {(record.step, record.time) for record in checkpoints.records() if record.step > chosen}

    abandoned = saved_later()
    from_latest = [str(directory.path) if word == name else word for word in command]
    return lambda: command if abandoned & saved_later() else from_latest
