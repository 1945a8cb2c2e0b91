"""A run from its first step to its export."""

import contextlib
import itertools
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jax

from meshloom.data.files import write_whole
from meshloom.data.jsonio import strict_json
from meshloom.data.tokenizer import Tokenizer
from meshloom.errors import require
from meshloom.mesh.axes import format_mesh
from meshloom.mesh.param import named_params
from meshloom.pretrained import bert
from meshloom.runs.config import RunConfig
from meshloom.runs.job import Job
from meshloom.runs.logs import Logs, Row
from meshloom.training.evaluation import Evaluator
from meshloom.training.loop import Step
from meshloom.training.state import State

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    out: Path
    state: State
    tokenizer: Tokenizer
    metrics: Row
    """The last line of metrics.jsonl."""
    scores: dict[str, Row]
    """The last evaluation of each dataset."""


def run(config: RunConfig) -> Result:
    """Train, evaluate and export, as `meshloom train` does."""
    the_run = Run(config)
    for _ in the_run.progress():
        pass
    return the_run.result()


class Run:
    def __init__(self, config: RunConfig) -> None:
        self.out = Path(config.out).expanduser() if config.out else _fresh_folder(config.recipe)
        require(
            not self.out.exists() or (self.out.is_dir() and not any(self.out.iterdir())),
            f"{self.out} is already there, and is not an empty folder. Choose another --out.",
        )
        self.job = job = Job(config)
        if jax.config.values["jax_compilation_cache_dir"] is None:
            jax.config.update("jax_compilation_cache_dir", str(job.cache / "compiled"))
        write_whole(self.out / "config.json", strict_json(job.description(), indent=2) + "\n")
        self.logs = Logs(self.out)
        self.state = job.initial_state()
        self.trainer, self.evaluator = job.trainer(), Evaluator(job.loss, job.ctx)
        self.metrics: Row = {}
        self.scores: dict[str, Row] = {}

    def progress(self) -> Iterator[Row]:
        """Do the run, and yield each line as it is added to metrics.jsonl or eval.jsonl."""
        job, execution = self.job, self.job.config.execution
        weights = sum(param.count(param.dims) for param in named_params(self.state.model).values())
        log.info(
            "%s weights on the mesh %s, for %s steps.",
            f"{weights:,}",
            format_mesh(job.layout.sizes),
            f"{job.steps:,}",
        )
        with jax.disable_jit(not execution.compile):
            self._compile_ahead()
            if job.config.eval.at_start:
                yield from self._evaluate(0)
            for start, stop in itertools.pairwise(self._pauses()):
                traced = start + 1 in execution.profiled
                with jax.profiler.trace(self.out / "tensorboard") if traced else contextlib.nullcontext():
                    yield from self._train(until=stop)
                if stop == job.steps or stop % (job.config.eval.every or job.steps) == 0:
                    yield from self._evaluate(stop)
        bert.export(
            bert.to_tensors(self.state.model, job.layout.fetch),
            job.config.model,
            job.tokenizer,
            self.out / "export",
        )

    def result(self) -> Result:
        return Result(self.out, self.state, self.job.tokenizer, self.metrics, self.scores)

    def _pauses(self) -> Iterator[int]:
        """The steps between which training runs without a break."""
        config, step = self.job.config, int(self.state.step)
        traced, every = config.execution.profiled, config.eval.every or self.job.steps
        while step < self.job.steps:
            yield step
            ahead = (self.job.steps, (step // every + 1) * every, traced.start - 1, traced.stop - 1)
            step = min(stop for stop in ahead if stop > step)
        yield step

    def _compile_ahead(self) -> None:
        batches, execution = self.job.batches, self.job.config.execution
        if execution.compile and execution.steps_per_dispatch <= len(batches):
            for shape in batches.shapes:
                feed = self.trainer.feed([batches.empty(shape)] * execution.steps_per_dispatch)
                self.trainer.compile(self.state, feed)

    def _train(self, *, until: int) -> Iterator[Row]:
        """A dispatch is logged once the next is on its way, so the devices never wait for the log."""
        self._clock = time.perf_counter()
        running: list[Step] = []
        sent: list[Step] = []
        for step in self.trainer.steps(self.state, self.job.batches, until=until):
            self.state = step.state
            sent.append(step)
            if step.ends_dispatch:
                yield from self._record(running)
                running, sent = sent, []
        yield from self._record(running)

    def _record(self, dispatch: list[Step]) -> Iterator[Row]:
        if not dispatch:
            return
        tokens = sum(step.metrics["tokens"] for step in dispatch)
        before, self._clock = self._clock, time.perf_counter()
        speed = tokens / (self._clock - before)
        for step in dispatch:
            self.metrics = {
                "step": step.number,
                "time": time.time(),
                **step.metrics,
                "tokens_per_second": speed,
            }
            self.logs.step(self.metrics)
            yield self.metrics

    def _evaluate(self, step: int) -> Iterator[Row]:
        for name, batches in self.job.eval_batches.items():
            scores = self.evaluator(self.state.model, batches)
            del scores["fill"]
            self.scores[name] = {"step": step, "dataset": name, **scores}
            self.logs.evaluation(self.scores[name])
            yield self.scores[name]


def _fresh_folder(recipe: str) -> Path:
    stem = f"runs/{recipe}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(Path(name) for name in names if not Path(name).exists())
