"""What a run gives a Python program."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from meshloom.errors import printable
from meshloom.rundir.logs import Row
from meshloom.runs.progress import describe_scores
from meshloom.tokenization.tokenizer import Tokenizer
from meshloom.training.state import State


@dataclass(frozen=True, repr=False)
class Result:
    out: Path
    status: Literal["finished", "paused"]
    state: State
    tokenizer: Tokenizer | None
    metrics: Row
    """The last line of metrics.jsonl."""
    scores: dict[str, Row]
    """The last evaluation of each dataset, or if the best checkpoint was exported, that one's."""

    def __fspath__(self) -> str:
        """So that it can stand for its run, as in `ml.load(result)`."""
        return str(self.out)

    def __repr__(self) -> str:
        heading = printable(f"The run in {self.out} is {self.status}")
        if self.metrics:
            heading += f" after {self.metrics['step']:,} steps, with a loss of {self.metrics['loss']:.4f}"
        return "\n".join([f"{heading}.", *map(describe_scores, self.scores.values())])


def resume_command(out: Path) -> str:
    return shlex.join(["meshloom", "resume", str(out)])
