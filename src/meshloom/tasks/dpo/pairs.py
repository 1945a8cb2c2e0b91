"""Pairs of answers in a batch. A prompt lies once in its row, and both answers attend to it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from meshloom.data.order import Selection
from meshloom.data.packing import Packing
from meshloom.nn.inputs import Rows, Tokens
from meshloom.nn.module import module
from meshloom.storage.cache import Entry
from meshloom.tasks.shared.batches import Batch, blank_row, blank_tokens
from meshloom.tasks.shared.sequences import Example, Sequences

_PROMPT, _CHOSEN, _REJECTED = _PARTS = range(3)


@module
class PairBatch(Batch):
    """Its labels are the tokens of the answers."""

    answer_numbers: Rows = None
    """For each label, its answer among those of the row: 0 and 1 are the first pair's chosen and rejected."""
    reference: Rows = None
    """For each of those answers, its log-probability under the reference model."""
    pair_numbers: Rows = None
    """For each pair of the row, its number in the dataset."""

    def answers(self) -> tuple[list[int], ...]:
        """Of a row that holds one pair: the ids of its prompt, its chosen answer and its rejected one."""
        return tuple(self.tokens.ids[self.tokens.segment_ids == part + 1].tolist() for part in _PARTS)


def pair_example(prompt: Sequence[int], chosen: Sequence[int], rejected: Sequence[int]) -> Example:
    """The token types say which part a token is of, and the labels' positions are their own."""
    ids = [*prompt, *chosen, *rejected]
    parts = [_PROMPT] * len(prompt) + [_CHOSEN] * len(chosen) + [_REJECTED] * len(rejected)
    return Example(ids, parts, range(len(prompt), len(ids)), ids[len(prompt) :])


def blank_pair_row(width: int) -> PairBatch:
    zeros = np.zeros(width, np.int32)
    tokens = replace(blank_tokens(width), max_segments=None, prefix_ids=zeros)
    row = replace(blank_row(width, labels=width), tokens=tokens)
    return PairBatch(
        **vars(row), answer_numbers=zeros, reference=np.zeros(2, np.float32), pair_numbers=zeros[:1]
    )


class Pairs(Sequences):
    def __init__(self, entry: Entry, *, length: int) -> None:
        """`length` bounds a prompt with either answer."""
        super().__init__(entry, length=2 * length)
        self.reference = np.full((len(self), 2), np.nan, np.float32)
        """For each pair, the reference's log-probabilities. A job fills in those that it will need."""

    def collate(self, selection: Selection, packing: Packing, rows: int) -> PairBatch:
        batch = super().collate(selection, packing, rows)
        pair = batch.tokens.segment_ids - 1
        part = batch.tokens.type_ids
        targets = batch.indices
        assert part is not None
        assert targets is not None
        skipped = _chosen_tokens_before(batch.tokens) * (part == _REJECTED)

        def at_labels(per_token: np.ndarray) -> np.ndarray:
            return np.take_along_axis(per_token, targets, axis=1) * batch.mask

        # A rejected answer's first token follows the prompt's last, and not the token that lies before it.
        starts_rejected = (part == _REJECTED) & (np.roll(part, 1, axis=1) != _REJECTED)
        previous = np.arange(part.shape[1], dtype=np.int32) - 1 - skipped * starts_rejected
        tokens = Tokens(
            ids=batch.tokens.ids,
            segment_ids=(len(_PARTS) * pair + part + 1) * batch.tokens.mask,
            positions=batch.tokens.positions - skipped,
            example_bits=batch.tokens.example_bits
            + (part == _REJECTED),  # Or both would share their dropout.
            prefix_ids=(len(_PARTS) * pair + 1) * (part != _PROMPT),
        )
        slots = packing.slots(2, (rows, self.capacity[2]), np.arange(len(selection)), 0)
        return PairBatch(
            tokens=tokens,
            indices=at_labels(previous),
            labels=batch.labels,
            mask=batch.mask,
            answer_numbers=at_labels(2 * pair + (part == _REJECTED)),
            reference=slots.fill(self.reference[selection.index]).reshape(rows, -1),
            pair_numbers=slots.fill(selection.index),
        )


def _chosen_tokens_before(tokens: Tokens) -> np.ndarray:
    """For each token, how many of its pair's chosen answer there are up to it."""
    in_row = np.cumsum(tokens.type_ids == _CHOSEN, axis=1, dtype=np.int32)
    starts = np.arange(in_row.shape[1]) - tokens.positions
    return in_row - np.take_along_axis(in_row, starts, axis=1)
