"""The scores by which a run chooses its best checkpoint and stops early."""

from dataclasses import replace

from meshloom import settings
from meshloom.config.run_config import RunConfig
from meshloom.errors import require, unknown
from meshloom.tasks.shared.user_code import code_in

MAX_EVALUATIONS = 20
"""In a run whose `eval.every` is auto."""


def with_best_score(config: RunConfig, scores: list[str], datasets: list[str]) -> RunConfig:
    best = scores[0] if config.checkpoint.best == "auto" else config.checkpoint.best
    target = config.eval.target
    known = [*scores, *(f"{dataset}/{name}" for dataset in datasets for name in scores)]
    # A function of the user's names its own scores, which only running it would show.
    if not any(key.endswith("metrics") for key in code_in(settings.keys(config))):
        if best is not None and best.removeprefix("-") not in known:
            raise unknown("checkpoint.best", best, known)
        if target and target[0].removeprefix("-") not in known:
            raise unknown("score in eval.stop_at", target[0], known)
    require(datasets or not target, "eval.stop_at needs data to score. Add --eval-data or --eval-fraction.")
    require(
        (best and datasets) or not (config.eval.patience or config.checkpoint.export == "best"),
        "Stopping early and exporting the best checkpoint need --eval-data, and a score in checkpoint.best.",
    )
    return replace(config, checkpoint=replace(config.checkpoint, best=best))
