"""`meshloom report`."""

import json
from dataclasses import dataclass
from typing import Annotated

from tyro.conf import Positional, arg

from meshloom.cli.terminal import Json
from meshloom.errors import printable


@dataclass(frozen=True)
class Report:
    """Write one HTML page with the curves, devices, samples and settings of a run, or of several."""

    directories: Annotated[Positional[tuple[str, ...]], arg(metavar="DIR...")]
    """Runs, which need not have finished, or folders of runs."""
    out: Annotated[str | None, arg(metavar="FILE")] = None
    """The default is report.html: in DIR, or for several, here."""
    json: Json = False

    def __call__(self) -> None:
        from meshloom.reporting.page import report

        path = report(self.directories, out=self.out)
        print(json.dumps({"out": str(path)}) if self.json else printable(f"The report is in {path}."))
