"""The order of examples, computed by index: there is no shuffle buffer and no state to save.

An epoch shuffles blocks of neighbouring examples, and then the examples within each window of blocks. A
corpus of one window or less is therefore shuffled completely, and a larger one is read in long runs.
"""

from dataclasses import dataclass

import numpy as np

from meshloom.data.hashing import Bits, Ints, below, hashed

BLOCK = 1 << 10
WINDOW = 1 << 20
_ROUNDS = 6
_RATE_SCALE = 1 << 24  # Rates are integers out of this, so that the counts are exact on any machine.


def permute(index: Ints, size: int | Ints, key: Bits) -> Ints:
    """Where `index` goes in the permutation of range(size) that `key` names.

    A Feistel network permutes the next power of four, and is repeated until it lands inside the range.
    """
    index, size, key = np.broadcast_arrays(index, size, key)
    half = (np.frexp(size)[1].astype(np.int64) + 1) // 2
    result = index.copy()
    todo = np.arange(len(index))
    while todo.size:
        width = half[todo]
        left, right = np.divmod(result[todo], 1 << width)
        for round_ in range(_ROUNDS):
            mixed = left ^ below(hashed(key[todo] + np.uint64(round_), right), 1 << width)
            left = right
            right = mixed
        result[todo] = (left << width) | right
        todo = todo[result[todo] >= size[todo]]
    return result


@dataclass(frozen=True)
class Order:
    """An endless, seeded sequence of epochs over `size` examples."""

    size: int
    seed: int

    def take(self, start: int, stop: int) -> "Selection":
        epoch, position = np.divmod(np.arange(start, stop), self.size)
        return self.at(epoch, position)

    def at(self, epoch: Ints, position: Ints) -> "Selection":
        first, size = self.window(position)
        slot = first + permute(position - first, size, hashed(self.seed, "window", epoch, first))
        block, offset = np.divmod(slot, BLOCK)
        full_blocks = self.size // BLOCK
        is_full = block < full_blocks  # A last, partial block stays where it is.
        block[is_full] = permute(block[is_full], full_blocks, hashed(self.seed, "blocks", epoch[is_full]))
        return Selection(self, epoch=epoch, position=position, index=block * BLOCK + offset)

    def unshuffled(self, index: Ints) -> "Selection":
        """Some examples by their numbers in the data, as of the first epoch."""
        return Selection(self, epoch=np.zeros_like(index), position=index, index=index)

    def window(self, position: Ints) -> tuple[Ints, Ints]:
        """The start and the size of the window around each position. The last one takes the remainder."""
        last = max(self.size // WINDOW - 1, 0) * WINDOW
        first = np.minimum(position // WINDOW * WINDOW, last)
        return first, np.where(first == last, self.size - last, WINDOW)


@dataclass(frozen=True)
class MixtureSource:
    """One source of a mixture: where its examples lie among all of them, and how often it is drawn."""

    start: int
    size: int
    rate: float


@dataclass(frozen=True)
class MixedOrder(Order):
    """A fixed interleaving of sources, each of which goes through epochs of its own.

    The first source takes its share of the turns, evenly spaced, and the others share the rest in the same
    way. So after any number of turns, each has had its share to within half the number of sources.
    """

    sources: tuple[MixtureSource, ...]

    def take(self, start: int, stop: int) -> "Selection":
        epoch, position, index = np.zeros((3, stop - start), np.int64)
        unassigned = np.arange(stop - start)
        turn = np.arange(start, stop)
        for number, source in enumerate(self.sources):
            share = round(_RATE_SCALE * source.rate / sum(each.rate for each in self.sources[number:]))
            before = (turn * share + _RATE_SCALE // 2) // _RATE_SCALE
            after = ((turn + 1) * share + _RATE_SCALE // 2) // _RATE_SCALE
            is_drawn = after > before
            order = Order(source.size, int(hashed(self.seed, "source", number)[0] >> 32))
            drawn = order.at(*np.divmod(before[is_drawn], source.size))
            slots = unassigned[is_drawn]
            epoch[slots] = drawn.epoch
            position[slots] = drawn.position
            index[slots] = source.start + drawn.index
            unassigned = unassigned[~is_drawn]
            turn = (turn - before)[~is_drawn]
        return Selection(self, epoch=epoch, position=position, index=index)


@dataclass(frozen=True)
class Selection:
    """Some examples of an order: for each its epoch, its position in that, and its index in the data."""

    order: Order
    epoch: Ints
    position: Ints
    index: Ints

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, which: Ints) -> "Selection":
        return Selection(self.order, self.epoch[which], self.position[which], self.index[which])

    def bits(self, purpose: str) -> Bits:
        """Random bits that belong to each example in its epoch."""
        return hashed(self.order.seed, purpose, self.epoch, self.index)

    def random_others(self, count: int) -> Ints:
        """For each example, `count` random indices from its window, whose blocks are being read anyway."""
        first, size = self.order.window(self.position)
        bits = hashed(self.bits("strangers")[:, None], np.arange(count))
        position = first[:, None] + below(bits, size[:, None])
        others = self.order.at(np.repeat(self.epoch, count), position.ravel())
        return others.index.reshape(-1, count)
