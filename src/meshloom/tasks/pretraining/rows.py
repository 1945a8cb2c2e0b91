"""Masked examples, and the packed rows that the model is given."""

from dataclasses import dataclass

import numpy as np

from meshloom.data.batches import Arrays
from meshloom.data.hashing import Ints
from meshloom.data.order import Picks
from meshloom.data.packing import Packing
from meshloom.tasks.pretraining.masking import Flags
from meshloom.tasks.sequences import token_rows


def row_room(*, length: int, predictions: int) -> Ints:
    """A row has room for tokens, for predictions and for examples."""
    return np.array([length, predictions, min(length // 4, max(length // 16, 8))])


@dataclass(frozen=True)
class Masked:
    """Examples, one to a row of [examples, length]."""

    inputs: Ints
    originals: Ints
    predicted: Flags
    second: Flags
    lengths: Ints
    random_next: Flags


def to_rows(masked: Masked, picks: Picks, packing: Packing, *, rows: int, room: Ints, mask_id: int) -> Arrays:
    def spread(kind: int, example: Ints, index: Ints | int, **values: np.ndarray) -> Arrays:
        return packing.spread(kind, (rows, room[kind]), example, index, **values)

    first_token = packing.offsets[:, 0]
    real = np.arange(room[0]) < masked.lengths[:, None]
    types = masked.second[real].astype(np.int32)
    tokens = token_rows(masked.inputs[real], types, masked.lengths, picks, packing, rows, room)
    example, position = np.nonzero(masked.predicted)
    predictions = spread(
        1,
        example,
        masked.predicted.cumsum(axis=1)[example, position] - 1,
        predict_at=first_token[example] + position,
        targets=masked.originals[example, position],
        is_prediction=np.ones(len(example), bool),
        is_mask=masked.inputs[example, position] == mask_id,
    )
    examples = spread(
        2,
        np.arange(len(picks)),
        0,
        starts_at=first_token,
        random_next=masked.random_next.astype(np.int32),
        is_example=np.ones(len(picks), bool),
    )
    return tokens | predictions | examples
