"""`meshloom demo`."""

import logging
import tempfile
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from tyro.conf import arg

from meshloom.cli.commands.train import whereabouts
from meshloom.errors import require

if TYPE_CHECKING:
    from meshloom.config.run_config import RunConfig

_FIRST_MESH = "data=2,tensor=2"
_SECOND_MESH = "stage=2,fsdp=2"
_LINES = 12
_BAR = 18


@dataclass(frozen=True)
class Demo:
    """Train one job on one device, and again on a mesh that changes halfway, and compare them. Offline."""

    out: Annotated[str | None, arg(metavar="DIR")] = None
    """The directory of the run on the meshes. The default is runs/lm-TIMESTAMP."""
    steps: int = 100
    """The length of each run."""

    def __call__(self) -> None:
        import jax

        jax.config.update("jax_platforms", "cpu")  # The meshes are virtual, whatever else the machine has.

        from meshloom.mesh.layout import Layout
        from meshloom.rundir.logs import read_log
        from meshloom.runs.run import Run

        require(self.steps > 0, f"--steps is {self.steps}. It must be 1 or more.")
        logging.getLogger("meshloom").setLevel(logging.WARNING)
        Layout(_FIRST_MESH).open()
        config = _config(self.steps)
        halfway = max(self.steps // 2, 1)

        print(f"1. A tiny Llama on {_FIRST_MESH}, stopped after step {halfway}.", flush=True)
        on_mesh = config.override({"execution.mesh": _FIRST_MESH, "out": self.out})
        stopped = Run(on_mesh, stop_after=halfway).complete(progress=True)

        print(f"2. The same run, resumed on {_SECOND_MESH}.", flush=True)
        changes = {"execution.mesh": _SECOND_MESH, "execution.microbatches": 2}
        resumed = Run.resumed(str(stopped.out), changes).complete(progress=True)

        print("3. The same job on one device, without a stop.", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            alone = Run(config.override({"execution.mesh": "data=1", "out": folder})).complete(progress=True)
            expected = [row["loss"] for row in read_log(alone.out, "metrics")]

        found = [row["loss"] for row in read_log(resumed.out, "metrics")]
        print(f"\n{side_by_side(expected, found, halfway=halfway)}\n\n{whereabouts(resumed)}")


def _config(steps: int) -> "RunConfig":
    from meshloom import recipes
    from meshloom.jobs.samples.records import manual
    from meshloom.storage.files import cache_folder, write_atomically

    text = cache_folder(None) / "demo" / "python-manual.txt"
    write_atomically(text, "\n\n".join(manual()))
    settings = {"data.vocab_size": 1000, "model.dropout": 0.1}
    return recipes.lm(size="llama-tiny", data=text, length=64, batch=16, steps=steps, set=settings)


def side_by_side(alone: list[float], on_mesh: list[float], *, halfway: int) -> str:
    """The two loss curves as bars that start from the lowest loss, with the figures."""
    steps = len(alone)
    highest = max(alone)
    lowest = min(*alone, highest - 1)

    def curve(loss: float) -> str:
        bar = "#" * round(1 + (_BAR - 1) * (loss - lowest) / (highest - lowest))
        return f"{loss:9.6f} {bar:<{_BAR}}"

    lines = [f"step  {' one device':<{10 + _BAR}}   four devices"]
    for step in sorted({*range(1, steps, max(steps // _LINES, 1)), halfway, min(halfway + 1, steps), steps}):
        mesh = _FIRST_MESH if step <= halfway else _SECOND_MESH
        lines.append(f"{step:4}  {curve(alone[step - 1])}  {curve(on_mesh[step - 1])}  {mesh}")
    difference = max(abs(b - a) / a for a, b in zip(alone, on_mesh, strict=True))
    lines.append(f"\nOver all {steps} steps, the losses differ by at most {difference:.1e} of their size.")
    return "\n".join(lines)
