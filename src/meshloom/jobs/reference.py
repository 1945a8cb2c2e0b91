"""The log-probabilities of a preference task's reference model, which are computed once and kept."""

import hashlib
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from meshloom.data.batches import StepsByExamples
from meshloom.data.hashing import Ints
from meshloom.errors import require
from meshloom.jobs.held_out import Subset
from meshloom.jobs.pretrained import open_pretrained
from meshloom.jobs.setup import Setup
from meshloom.jobs.splits import EVAL_SEED, Split
from meshloom.jobs.weights import load_model
from meshloom.models.config import Model
from meshloom.rundir.directory import REFERENCE
from meshloom.storage.files import write_atomically
from meshloom.tasks.dpo.objective import reference_forward
from meshloom.tasks.dpo.pairs import Pairs
from meshloom.training.evaluation import Evaluator

log = logging.getLogger(__name__)

_CHECKED_AGAIN = 8  # Pairs.
_SAME_MODEL = 0.02  # Relative, and wide enough for another dtype.
_CHECKSUM_BYTES = 32
_SECONDS_BETWEEN_LINES = 30


def fill_reference(
    setup: Setup, needed: Sequence[tuple[Split, Ints]], *, load: Callable[[], Model], run: Path | None
) -> None:
    """For some examples of each split. The model is loaded only if the `run` has not kept them all."""
    missing = []
    for split, numbers in needed:
        pairs = split.dataset.examples
        if isinstance(pairs, Pairs):
            if run:
                _read(_file(run, split), into=pairs.reference)
            if (unknown := np.unique(numbers[np.isnan(pairs.reference[numbers, 0])])).size:
                missing.append((split, pairs, unknown))
    if not missing:
        return
    total = sum(len(unknown) for _, _, unknown in missing)
    log.info("Computing the reference's log-probabilities for %s pairs, once.", f"{total:,}")
    model = load()
    evaluator = Evaluator(reference_forward, setup.ctx, deterministic=setup.config.execution.deterministic)
    for split, pairs, unknown in missing:
        known = np.flatnonzero(~np.isnan(pairs.reference[:, 0]))[:_CHECKED_AGAIN]
        numbers = np.union1d(unknown, known)
        some = replace(split.dataset, examples=Subset(pairs, numbers, len(pairs), is_complement=False))
        steps = StepsByExamples(setup.config.eval.batch or setup.config.train.batch, len(numbers))
        batches = Split(some, len(numbers), len(numbers)).batches(setup, steps, seed=EVAL_SEED)
        log_probs = evaluator(model, batches, on_batch=_progress()).outputs
        require(
            np.allclose(log_probs[np.isin(numbers, known)], pairs.reference[known], _SAME_MODEL, _SAME_MODEL),
            "The reference model has changed since the run began. Restore it, or start a new run.",
        )
        pairs.reference[unknown] = log_probs[np.isin(numbers, unknown)]


def keep_reference(splits: Sequence[Split], run: Path) -> None:
    """As float32, with NaN for what was not computed, and then a checksum."""
    for split in splits:
        if isinstance(split.dataset.examples, Pairs):
            content = split.dataset.examples.reference.astype("<f4").tobytes()
            write_atomically(_file(run, split), content + hashlib.sha256(content).digest())


def load_reference(setup: Setup) -> Model:
    """The model that `task.reference` names."""
    name = setup.config.task.reference
    require(name, "Rewards are relative to a reference model. Name it with --set task.reference=MODEL.")
    pretrained = open_pretrained(name, cache=setup.config.cache)
    require(
        pretrained.tokenizer is None or pretrained.tokenizer.ids == setup.tokenizer.ids,
        f"The reference, {name}, has another vocabulary. Name one with the same as task.reference.",
    )
    return load_model(pretrained, pretrained.model, setup.objective.head, setup.ctx.layout)


def _progress() -> Callable[[int, int], None]:
    shown = time.monotonic()

    def on_batch(done: int, total: int) -> None:
        nonlocal shown
        if time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
            log.info("  %s of %s batches", f"{done:,}", f"{total:,}")
            shown = time.monotonic()

    return on_batch


def _file(run: Path, split: Split) -> Path:
    return run / REFERENCE / f"{split.dataset.fingerprint}.bin"


def _read(file: Path, *, into: np.ndarray) -> None:
    if not file.exists():
        return
    stored = file.read_bytes()
    content = stored[:-_CHECKSUM_BYTES]
    if hashlib.sha256(content).digest() == stored[-_CHECKSUM_BYTES:]:
        into[:] = np.frombuffer(content, "<f4").reshape(into.shape)
    else:
        log.warning("%s is damaged, and is computed again.", file)
