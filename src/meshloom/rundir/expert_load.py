"""`expert_load` in metrics.jsonl: for each layer, each expert's share of the step's routes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_DECIMALS = 5  # A large model has thousands of shares in each line.


def read_load(row: Mapping[str, Any]) -> np.ndarray | None:
    """Layers by experts. None for a dense model, and for a line that someone edited."""
    try:
        load = np.array(row.get("expert_load"), float)
    except (TypeError, ValueError):
        return None
    return load if load.ndim == 2 and load.size and np.isfinite(load).all() else None


def logged_load(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """With one figure that a tracker can plot: the busiest expert's load, where an even one is 1."""
    load = read_load(metrics)
    if load is None:
        return {}
    return {
        "expert_load": load.round(_DECIMALS).tolist(),
        "max_expert_load": float(load.max() * load.shape[1]),
    }
