"""What generation needs of a model."""

from typing import NamedTuple, Protocol

import jax

from meshloom.nn.attention.layer import KeyValues
from meshloom.nn.block import Block
from meshloom.nn.context import Context
from meshloom.nn.inputs import Tokens


class Prefill(NamedTuple):
    next_ids: jax.Array
    """For each prompt, the token that the first step reads."""
    cache: list[KeyValues]
    """For each block, the tokens before that one."""
    cross: list[KeyValues | None]
    """For each block, the encoder's output, if there is one."""


class Generative(Protocol):
    def decoder_blocks(self) -> list[Block]: ...

    def prefill(self, prompts: Tokens, ctx: Context) -> Prefill:
        """The prompts are padded on the left."""

    def embed(self, ids: jax.Array, positions: jax.Array, ctx: Context) -> jax.Array:
        """The input of the decoder's first block."""

    def position_bias(self, queries: jax.Array, keys: jax.Array, ctx: Context) -> jax.Array | None:
        """What the scores gain between generated tokens, given the steps at which they came."""

    def logits(self, x: jax.Array, ctx: Context) -> jax.Array:
        """From the output of the decoder's last block."""
