"""The log-probabilities of a preference task's reference model, which are computed once and kept."""

import hashlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from meshloom.config.run_config import RunConfig
from meshloom.data.batches import StepsByExamples
from meshloom.data.hashing import Ints
from meshloom.errors import InputError, require
from meshloom.jobs.batching import batches_of
from meshloom.jobs.held_out import Subset
from meshloom.jobs.pretrained import Adapted, open_pretrained, with_adapter
from meshloom.jobs.setup import Setup
from meshloom.jobs.splits import EVAL_SEED, Split
from meshloom.jobs.weights import find_weights, load_model
from meshloom.models.config import Model
from meshloom.pretrained.folder import ModelFolder, PretrainedModel
from meshloom.pretrained.tensors import checksum
from meshloom.rundir.directory import REFERENCE
from meshloom.storage.checksums import fingerprint
from meshloom.storage.files import write_atomically
from meshloom.storage.hub import at_commit
from meshloom.tasks.dpo.objective import reference_forward
from meshloom.tasks.dpo.pairs import Pairs
from meshloom.training.evaluation import Evaluator

log = logging.getLogger(__name__)

_NAME_IT = "Name it with --set task.reference=MODEL, or for a run that has gone on, DIR@STEP."
_RANDOM = "random weights"
_CHECKSUM_BYTES = 32
_SECONDS_BETWEEN_LINES = 30


def fill_reference(
    setup: Setup, needed: Mapping[Split, Sequence[Ints]], *, load: Callable[[], Model], run: Path | None
) -> None:
    """For blocks of each split's examples. The model is loaded only if the `run` has not kept them all."""
    missing = []
    for split, blocks in needed.items():
        pairs = split.dataset.examples
        if isinstance(pairs, Pairs):
            if run:
                _read(_file(run, split), into=pairs.reference)
            unknowns = (np.unique(numbers[np.isnan(pairs.reference[numbers, 0])]) for numbers in blocks)
            missing += [(split, pairs, unknown) for unknown in unknowns if unknown.size]
    if not missing:
        return
    total = sum(len(unknown) for _, _, unknown in missing)
    log.info("Computing the reference's log-probabilities for %s pairs, once.", f"{total:,}")
    model = load()
    evaluator = Evaluator(reference_forward, setup.ctx, deterministic=setup.config.execution.deterministic)
    train = setup.config.train
    batch = train.batch if train.exact else setup.config.eval.batch or train.batch
    progress = _Progress(total)
    for split, pairs, unknown in missing:
        some = replace(split.dataset, examples=Subset(pairs, unknown, len(pairs), is_complement=False))
        remaining = Split(some, len(unknown), len(unknown))
        steps = StepsByExamples(batch, len(unknown))
        batches = batches_of(remaining, setup, steps, seed=EVAL_SEED, round_shapes=train.exact)
        pairs.reference[unknown] = evaluator(model, batches, on_batch=lambda *_: progress.add(batch)).outputs


def keep_reference(splits: Sequence[Split], run: Path) -> None:
    """As float32, with NaN for what was not computed, and then a checksum."""
    for split in splits:
        if isinstance(split.dataset.examples, Pairs):
            content = split.dataset.examples.reference.astype("<f4").tobytes()
            write_atomically(_file(run, split), content + hashlib.sha256(content).digest())


def open_reference(config: RunConfig, *, init_commit: str | None = None) -> PretrainedModel | None:
    """The model that `task.reference` names, or else the one that the run starts from."""
    name = config.task.reference or (config.init and at_commit(config.init, init_commit))
    try:
        return open_pretrained(name, cache=config.cache) if name else None
    except InputError as error:
        raise InputError(f"The reference cannot be opened. {error} {_NAME_IT}") from None


def reference_checksum(reference: PretrainedModel | None) -> str:
    """It is the same for a run's checkpoint and for what the run wrote of it."""
    if reference is None:
        return _RANDOM
    reference = with_adapter(reference)
    if isinstance(reference, Adapted):
        own = checksum((name, tensor.read()) for name, tensor in reference.adapter.tensors.items())
        return fingerprint(reference.base.weights.checksum, own)
    if isinstance(reference, ModelFolder):
        return reference.weights.checksum
    like = reference.model.abstract(reference.head)
    wanted = find_weights(reference, reference.model, like, reference.head, complete=True).wanted
    return checksum(reference.tensors(wanted, dtype=np.dtype(np.float32)))


def require_same_reference(reference: PretrainedModel | None, recorded: str | None) -> None:
    require(
        recorded is None or recorded == reference_checksum(reference),
        f"{reference.name if reference else _RANDOM} is not the reference with which the run began, as its "
        f"weights have another checksum. {_NAME_IT}",
    )


def load_reference(reference: PretrainedModel | None, setup: Setup) -> Model:
    """With any tokens that the run has added, as they were at its start."""
    if reference is None:
        raise InputError(f"Rewards are relative to a reference model. {_NAME_IT}")
    require(
        reference.tokenizer is None or reference.tokenizer.ids.items() <= setup.tokenizer.ids.items(),
        f"The reference, {reference.name}, has another vocabulary. Name one with the same as task.reference.",
    )
    config = replace(reference.model, vocab=max(reference.model.vocab or 0, setup.tokenizer.size))
    return load_model(reference, config, setup.objective.head, setup.ctx.layout, new_tokens=True)


class _Progress:
    def __init__(self, total: int) -> None:
        self._total = total
        self._done = 0
        self._shown = time.monotonic()

    def add(self, pairs: int) -> None:
        self._done = min(self._done + pairs, self._total)
        if time.monotonic() - self._shown > _SECONDS_BETWEEN_LINES:
            log.info("  %s of %s pairs", f"{self._done:,}", f"{self._total:,}")
            self._shown = time.monotonic()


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
