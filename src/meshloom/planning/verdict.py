"""What `verify` concludes from its comparisons, whether of numbers or of bits."""

from typing import Any

import numpy as np


def relative_differences(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    return np.abs(actual - expected) / np.maximum(np.abs(expected), 1e-30)


def verdict(compared: list[dict[str, Any]], *, reference: str, steps: int) -> dict[str, Any]:
    """`compared` has an entry for each layout but the reference."""
    differences = [each["first_difference"] for each in compared if each["first_difference"] is not None]
    return {
        "same": not differences,
        "max_loss_difference": float(np.max([each["max_loss_difference"] for each in compared])),
        "first_difference": differences[0] if differences else None,
        "steps": steps,
        "reference": reference,
        "layouts": compared,
    }
