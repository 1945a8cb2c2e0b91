"""`meshloom status`."""

from dataclasses import asdict, dataclass
from typing import Annotated

from tyro.conf import Positional, arg

from meshloom.cli.terminal import Json


@dataclass(frozen=True)
class Status:
    """Show runs as a table: state, step, time left, scores, disk used and the settings that differ."""

    directories: Annotated[Positional[tuple[str, ...]], arg(metavar="DIR...")]
    """Runs, live or ended, or folders of runs."""
    json: Json = False

    def __call__(self) -> None:
        from concurrent.futures import ThreadPoolExecutor

        from meshloom.reporting.overview import Overview, differing_settings
        from meshloom.reporting.stored import find_runs
        from meshloom.reporting.tables import status_text
        from meshloom.storage.json_files import strict_json

        with ThreadPoolExecutor(8) as pool:  # On an object store, each run takes many requests.
            runs = list(pool.map(Overview.read, find_runs(self.directories)))
        if not self.json:
            print(status_text(runs))
            return
        keys = differing_settings(runs)
        documents = [
            asdict(run) | {"settings": {key: run.settings[key] for key in keys if key in run.settings}}
            for run in runs
        ]
        print(strict_json({"runs": documents}))
