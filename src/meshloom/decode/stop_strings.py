"""Ending a text at a string, inside the compiled loop, however the string falls across tokens."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np


class StopStrings:
    """An automaton over tokens. A state is the longest start of a stop string with which the text ends.

    As in `transformers`, a string may begin in the prompt, and may end anywhere in the newest token.
    """

    def __init__(self, strings: Sequence[str], tokens: Mapping[int, bytes]) -> None:
        after_byte, is_whole = _byte_automaton([string.encode(errors="replace") for string in strings])
        count = len(is_whole)
        # Most tokens act alike, and share a row. The first is for ids that the tokenizer lacks.
        rows = {(np.zeros(count, np.int32).tobytes(), np.zeros(count, bool).tobytes()): 0}
        self._row_of = np.zeros(max(tokens) + 2, np.int32)
        for length in set(map(len, tokens.values())):
            ids = [id_ for id_, token in tokens.items() if len(token) == length]
            spellings = np.array([list(tokens[id_]) for id_ in ids], np.uint8)
            states = np.tile(np.arange(count, dtype=np.int32), (len(ids), 1))
            stops = np.zeros(states.shape, bool)
            for column in spellings.T:
                states = after_byte[states, column[:, None]]
                stops |= is_whole[states]
            for id_, to, stop in zip(ids, states, stops, strict=True):
                self._row_of[id_] = rows.setdefault((to.tobytes(), stop.tobytes()), len(rows))
        self._next = np.stack([np.frombuffer(to, np.int32) for to, _ in rows])
        self._stops = np.stack([np.frombuffer(stop, bool) for _, stop in rows])

    def advance(self, states: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The next states, and whether each token completes a string."""
        rows = jnp.asarray(self._row_of).at[tokens].get(mode="clip")
        return jnp.asarray(self._next)[rows, states], jnp.asarray(self._stops)[rows, states]

    def after(self, prefixes: jax.Array) -> jax.Array:
        """The state after each row of tokens. Padding, as the last id, leaves the first state."""

        def read(states: jax.Array, tokens: jax.Array) -> tuple[jax.Array, None]:
            return self.advance(states, tokens)[0], None

        return jax.lax.scan(read, jnp.zeros(len(prefixes), jnp.int32), prefixes.T)[0]


def _byte_automaton(strings: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Aho and Corasick's: the state after each state and byte, and whether a state ends with a string."""
    starts = sorted({string[:length] for string in strings for length in range(len(string) + 1)})
    numbers = {start: number for number, start in enumerate(starts)}
    after_byte = np.zeros((len(starts), 256), np.int32)
    for start in sorted(starts, key=len):
        suffixes = (start[cut:] for cut in range(1, len(start) + 1))
        fallback = next((numbers[suffix] for suffix in suffixes if suffix in numbers), 0)
        after_byte[numbers[start]] = [
            numbers.get(start + bytes([byte]), after_byte[fallback, byte]) for byte in range(256)
        ]
    return after_byte, np.array([start.endswith(tuple(strings)) for start in starts])
