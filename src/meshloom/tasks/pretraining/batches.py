"""Masked examples, and the batch that they are packed into."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from meshloom.data.batches import Examples
from meshloom.data.hashing import Ints
from meshloom.data.order import Selection
from meshloom.data.packing import Packing
from meshloom.nn.inputs import Rows
from meshloom.nn.module import module
from meshloom.tasks.pretraining.masking import Flags
from meshloom.tasks.shared.batches import Batch, pack_tokens


@module
class MaskedBatch(Batch):
    """Its labels are the tokens to predict."""

    shows_mask: Rows = None
    """For each of those, whether the input there is [MASK]."""
    cls_indices: Rows = None
    """For each example of a row, where it starts."""
    is_random_next: Rows = None
    is_example: Rows = None


@dataclass(frozen=True)
class Masked:
    """Examples, one to a row of [examples, length]."""

    inputs: Ints
    originals: Ints
    predicted: Flags
    type_ids: Flags
    """BERT's token types: whether each token is in the second text."""
    lengths: Ints
    random_next: Flags


def row_capacity(*, length: int, predictions: int) -> Ints:
    """A row holds tokens, predictions and examples."""
    return np.array([length, predictions, min(length // 4, max(length // 16, 8))])


class MaskedExamples(Examples):
    mask_id: int

    @abstractmethod
    def read(self, selection: Selection) -> Masked: ...

    def collate(self, selection: Selection, packing: Packing, rows: int) -> MaskedBatch:
        masked = self.read(selection)
        is_token = np.arange(self.capacity[0]) < masked.lengths[:, None]
        tokens = pack_tokens(
            masked.inputs[is_token],
            masked.lengths,
            selection,
            packing,
            shape=(rows, self.capacity[0]),
            type_ids=masked.type_ids[is_token],
        )
        starts = packing.offsets[:, 0]
        example, position = np.nonzero(masked.predicted)
        number_in_example = masked.predicted.cumsum(axis=1)[example, position] - 1
        predictions = packing.slots(1, (rows, self.capacity[1]), example, number_in_example)
        examples = packing.slots(2, (rows, self.capacity[2]), np.arange(len(selection)), 0)
        return MaskedBatch(
            tokens=tokens,
            indices=predictions.fill(starts[example] + position),
            labels=predictions.fill(masked.originals[example, position]),
            mask=predictions.fill(True),
            shows_mask=predictions.fill(masked.inputs[example, position] == self.mask_id),
            cls_indices=examples.fill(starts),
            is_random_next=examples.fill(masked.random_next),
            is_example=examples.fill(True),
        )
