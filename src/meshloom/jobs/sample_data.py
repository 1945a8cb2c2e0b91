"""A tiny model that is given no data trains on built-in sample data, so that any recipe can be tried."""

import logging
from pathlib import Path

from meshloom.config.run_config import RunConfig
from meshloom.jobs import sample_records
from meshloom.jobs.indexing import index
from meshloom.storage.checksums import fingerprint
from meshloom.storage.files import cache_folder, write_atomically

log = logging.getLogger(__name__)

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
RECORDS = {
    "classify": sample_records.reviews,
    "tag": sample_records.voyages,
    "qa": sample_records.whereabouts,
    "translate": sample_records.translations,
    "seq2seq": sample_records.spellings,
    "chat": sample_records.conversations,
    "dpo": sample_records.preferences,
    "rag": sample_records.questions,
    "embed": sample_records.searches,
    "rerank": sample_records.searches,
}
"""The other recipes read running text."""


def with_sample_data(config: RunConfig) -> RunConfig:
    if not config.wants_sample_data:
        return config
    files = sample_records.split(RECORDS.get(config.recipe, sample_records.manual))
    folder = cache_folder(config.cache) / "examples" / f"{config.recipe}-{fingerprint(files)[:8]}"
    train, dev = (_cached_file(folder / name, text) for name, text in files.items())
    log.warning("There is no --data, so this trains on a small sample: %s.", train)
    changes: dict[str, object] = {"data.paths": [train], "eval.data": config.eval.data or [dev]}
    if config.recipe == "rag" and config.task.retrieval and not config.task.index:
        encoder = config.task.encoder or ENCODER
        passages = sample_records.json_lines(sample_records.passages())
        out = folder / f"index-{fingerprint(encoder)[:8]}"
        devices = config.execution.layout.size  # Virtual ones can be made only once.
        index(
            _cached_file(folder / "passages.jsonl", passages),
            encoder=encoder,
            out=out,
            devices=devices,
            cache=config.cache,
        )
        changes["task.index"] = out
    return config.override(changes)


def _cached_file(path: Path, text: str) -> Path:
    if not path.exists():
        write_atomically(path, text)
    return path
