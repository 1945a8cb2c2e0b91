"""The page: it needs no other file, runs no script, and escapes all that comes from a run."""

import datetime
import logging
import os
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from meshloom.arguments import checked
from meshloom.config.run_config import OWN_RECIPES
from meshloom.errors import InputError, printable, require
from meshloom.reporting.charts import chart, colour
from meshloom.reporting.devices import Device, devices_of
from meshloom.reporting.history import History
from meshloom.reporting.stored import find_runs, folder_named, setting_text
from meshloom.rundir.logs import Row
from meshloom.storage.files import check_writable, write_atomically
from meshloom.storage.paths import PathLike, as_path_list, locate

log = logging.getLogger(__name__)

MAX_RUNS = 50


@checked
def report(directories: PathLike | Sequence[PathLike], *, out: PathLike | None = None) -> Path:
    """Write one HTML page for these runs, or folders of runs.

    By default it is report.html: in the directory if only one is named, and otherwise here.
    """
    names = list(dict.fromkeys(as_path_list(directories)))
    folders = find_runs(names)
    require(len(folders) <= MAX_RUNS, f"A report takes from 1 to {MAX_RUNS} runs, and not {len(folders)}.")
    if out is None:
        out = str(folder_named(names[0]) / "report.html") if len(names) == 1 else "report.html"
    check_writable(os.fspath(out), inputs=[])
    path = locate(os.fspath(out))
    require(
        path.suffix.lower() in (".html", ".htm") or not path.exists(),
        f"--out is {path}, which is already there and is not a page. Name a file that ends in .html.",
    )
    write_atomically(path, _page(_histories(folders)))
    return path


def _histories(folders: Sequence[Path]) -> list[History]:
    """One that cannot be read is left out, unless none can."""
    runs = []
    errors = []
    for folder in folders:
        try:
            runs.append(History.read(str(folder)))
        except (InputError, OSError) as error:
            errors.append(error)
    if not runs:
        raise errors[0]
    for each in errors:
        log.warning("%s The report leaves that run out.", each)
    return runs


def _page(runs: Sequence[History]) -> str:
    templates = jinja2.Environment(autoescape=True, finalize=_visible, trim_blocks=True, lstrip_blocks=True)
    templates.filters |= {"setting": setting_text, "clock": _clock, "details": _details, "figure": _figure}
    keys = list(dict.fromkeys(key for run in runs for key in run.settings))
    first = runs[0].settings
    differing = [key for key in keys if any(run.settings.get(key) != first.get(key) for run in runs)]
    titles = dict.fromkeys(title for run in runs for title in run.curves)
    source = files(__package__).joinpath("page.html").read_text("utf-8")
    return templates.from_string(source).render(
        runs=runs,
        colours=[colour(number) for number in range(len(runs))],
        charts={title: chart(title, runs) for title in titles},
        scores=list(dict.fromkeys(title for run in runs for title in run.scores)),
        meshes=[_mesh(run) for run in runs],
        keys=keys,
        differing=differing,
    )


def _mesh(run: History) -> tuple[list[Device], int]:
    if "mesh" not in run.last_start:
        return [], 0
    is_own = run.settings["recipe"] in OWN_RECIPES
    return devices_of(run.last_start["mesh"], run.settings.get("execution.rules"), is_own=is_own)


def _visible(value: Any) -> Any:
    """Markup, which only the charts are, has a type of its own."""
    return "\n".join(map(printable, value.split("\n"))) if type(value) is str else value


def _figure(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_figure, value)) or "none"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1e4 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else setting_text(value)


def _clock(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).strftime("%Y-%m-%d %H:%M:%S")


def _details(event: Row) -> str:
    if "changes" in event:
        changes = event["changes"].items()
        return "; ".join(f"{key}: {setting_text(x['old'])} → {setting_text(x['new'])}" for key, x in changes)
    if "new" in event:
        return f"{event.get('old')} → {event['new']}"
    left_out = ("event", "step", "time", "state_bytes_per_device")
    return "; ".join(f"{key}: {setting_text(value)}" for key, value in event.items() if key not in left_out)
