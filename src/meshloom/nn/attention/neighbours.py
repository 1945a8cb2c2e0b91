"""First weights with which attention already looks at a token's neighbours.

From random weights, a masked language model guesses from token frequencies for thousands of steps, until its
attention finds the tokens nearby. That is nothing to a long run, and all of a short one.
"""

from dataclasses import replace

import numpy as np

from meshloom.mesh.param import Param
from meshloom.nn.attention.layer import Attention
from meshloom.nn.linear import Linear

_WAVES = 12  # The shortest ones, which tell near positions apart.
_GAIN = 3


def sinusoidal(positions: Param, *, amplitude: float) -> Param:
    """A position table of sine and cosine pairs."""
    length, embed = positions.value.shape
    angle = np.arange(length)[:, None] * _frequencies(positions).repeat(2)[:embed]
    waves = np.where(np.arange(embed) % 2 == 0, np.sin(angle), np.cos(angle))
    return replace(positions, value=positions.value.at[:].set(amplitude * waves))


def attending_to_neighbours(attention: Attention, positions: Param) -> Attention:
    """Stacked attention whose heads attend to the offsets -1, 1, -2, 2 and so on.

    A shift of position is a rotation of each pair, so a key is its own pairs and a query the rotated ones.
    """
    _, embed, heads, head = attention.key.weight.value.shape
    query, key = np.zeros((2, 1, embed, heads, head), np.float32)
    for number in range(heads):
        offset = (number // 2 + 1) * (1 if number % 2 else -1)
        for wave, angle in enumerate(offset * _frequencies(positions)[: min(_WAVES, head // 2)]):
            pair = slice(2 * wave, 2 * wave + 2)
            key[0, pair, number, pair] = np.eye(2)
            query[0, pair, number, pair] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]

    def add(linear: Linear, extra: np.ndarray) -> Linear:
        return replace(linear, weight=replace(linear.weight, value=linear.weight.value + _GAIN * extra))

    return replace(attention, query=add(attention.query, query), key=add(attention.key, key))


def _frequencies(positions: Param) -> np.ndarray:
    length, embed = positions.value.shape
    return float(length) ** (-np.arange(0, embed, 2) / embed)
