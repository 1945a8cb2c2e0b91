"""Span corruption (Raffel et al., 2020). This is part of the run format.

The documents are joined, and cut into the longest windows whose source and target both fit. In a window, a
fixed share of the tokens is dropped, in a fixed number of spans, and every way of placing those is as likely.
"""

import bisect

import numpy as np

from meshloom.data.hashing import Ints, hashed
from meshloom.data.order import Selection
from meshloom.data.store.reader import Store
from meshloom.errors import require
from meshloom.storage.checksums import fingerprint
from meshloom.tasks.seq2seq.config import SpansConfig
from meshloom.tokenization.tokenizer import Tokenizer


class CorruptedSpans:
    def __init__(
        self, store: Store, tokenizer: Tokenizer, config: SpansConfig, *, capacity: tuple[int, int]
    ) -> None:
        self._store = store
        self.is_remote = store.is_remote
        self._config = config
        self._sentinels = np.array(tokenizer.sentinels)
        self._end = tokenizer.end

        def overflows(window: int) -> bool:
            return bool((self._lengths(np.array([window]))[0] > capacity).any())

        self.window = 1 + bisect.bisect_left(range(2, sum(capacity)), True, key=overflows)
        require(self.window > 1, "--target-length is too short for a span. Make it 3 or more.")
        self.longest = self._lengths(np.array([min(self.window, max(store.tokens, 2))]))[0]
        self.fingerprint = fingerprint(store.fingerprint, self.window)

    def __len__(self) -> int:
        return (self._store.tokens + self.window - 2) // self.window  # A last, lone token makes no example.

    def lengths(self, index: Ints) -> Ints:
        return self._lengths(self._window_sizes(index))

    def read(self, selection: Selection, index: Ints) -> tuple[Ints, Ints]:
        sources = [np.zeros(0, np.int64)]
        targets = [np.zeros(0, np.int64)]
        starts = index * self.window
        for start, size, bits in zip(starts, self._window_sizes(index), selection.bits("spans"), strict=True):
            tokens = self._store.read("tokens", start, start + size).astype(np.int64)
            dropped, spans = (int(count[0]) for count in self._noise_counts(np.array([size])))
            kept_lengths = _random_lengths(size - dropped, spans, hashed(bits, "kept"))
            noise_lengths = _random_lengths(dropped, spans, hashed(bits, "lost"))
            interleaved = np.stack([kept_lengths, noise_lengths], axis=1).ravel()
            is_noise = np.tile([False, True], spans).repeat(interleaved)
            sentinels = self._sentinels[:spans]
            source = np.insert(tokens[~is_noise], kept_lengths.cumsum(), sentinels)
            target = np.insert(tokens[is_noise], noise_lengths.cumsum() - noise_lengths, sentinels)
            sources.append(np.append(source, self._end))
            targets.append(np.append(target, self._end))
        return np.concatenate(sources), np.concatenate(targets)

    def read_ahead(self, index: Ints) -> None:
        starts = index * self.window
        self._store.read_ahead("tokens", starts, starts + self._window_sizes(index))

    def _window_sizes(self, index: Ints) -> Ints:
        return np.minimum(self._store.tokens - index * self.window, self.window)

    def _noise_counts(self, windows: Ints) -> tuple[Ints, Ints]:
        """How many tokens are dropped, and in how many spans."""
        dropped = np.clip(np.rint(windows * self._config.noise_density).astype(np.int64), 1, windows - 1)
        spans = np.rint(dropped / self._config.mean_span).astype(np.int64)
        return dropped, np.clip(spans, 1, np.minimum(windows - dropped, len(self._sentinels)))

    def _lengths(self, windows: Ints) -> Ints:
        dropped, spans = self._noise_counts(windows)
        return np.stack([windows - dropped, dropped], axis=1) + spans[:, None] + 1


def _random_lengths(total: int, parts: int, bits: np.ndarray) -> Ints:
    """Random lengths, each 1 or more, that add up to `total`."""
    cuts = np.sort(hashed(bits, np.arange(total - 1)).argsort(kind="stable")[: parts - 1]) + 1
    return np.diff(cuts, prepend=0, append=total)
