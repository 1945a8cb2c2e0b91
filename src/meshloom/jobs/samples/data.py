"""A tiny model that is given no data trains on built-in sample data, so that any recipe can be tried."""

import logging
from pathlib import Path

from meshloom.config.run_config import RunConfig
from meshloom.jobs.indexing import index
from meshloom.jobs.samples import records
from meshloom.storage.checksums import fingerprint
from meshloom.storage.files import cache_folder, write_atomically

log = logging.getLogger(__name__)

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
RECORDS = {
    "classify": records.reviews,
    "tag": records.voyages,
    "qa": records.whereabouts,
    "translate": records.translations,
    "seq2seq": records.spellings,
    "chat": records.conversations,
    "dpo": records.preferences,
    "rag": records.questions,
    "embed": records.searches,
    "rerank": records.searches,
}
"""The other recipes read running text."""


def with_sample_data(config: RunConfig) -> RunConfig:
    if not config.wants_sample_data:
        return config
    files = records.split(RECORDS.get(config.recipe, records.manual))
    folder = cache_folder(config.cache) / "examples" / f"{config.recipe}-{fingerprint(files)[:8]}"
    train, dev = (_cached_file(folder / name, text) for name, text in files.items())
    log.warning("There is no --data, so this trains on a small sample: %s.", train)
    changes: dict[str, object] = {"data.paths": [train], "eval.data": config.eval.data or [dev]}
    if config.recipe == "rag" and config.task.retrieval and not config.task.index:
        encoder = config.task.encoder or ENCODER
        passages = records.json_lines(records.passages())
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
