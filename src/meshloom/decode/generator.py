"""Continuing prompts with GPT-2: in batches, on the mesh, in one compiled loop with a key-value cache."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshloom.data.hashing import hashed
from meshloom.decode.sampling import DecodeConfig, choose
from meshloom.mesh.devices import compiler_options
from meshloom.models.gpt2 import Gpt2
from meshloom.nn.attention import Memory, Segments
from meshloom.nn.block import Block
from meshloom.nn.context import Context
from meshloom.nn.dropout import mix
from meshloom.nn.embedding import vocab_logits

log = logging.getLogger(__name__)

_NOTHING = -1
_NARROWEST = 16


class Generator:
    def __init__(
        self, config: DecodeConfig, ctx: Context, *, end: int | None, batch: int, deterministic: bool
    ) -> None:
        """`end` is the token after which a text stops."""
        self._config, self._layout, self._batch = config, ctx.layout, batch
        write = functools.partial(_write, config=config, ctx=ctx, end=_NOTHING if end is None else end)
        options = compiler_options(deterministic=deterministic)
        self._write = jax.jit(write, out_shardings=ctx.layout.replicated, compiler_options=options)

    def __call__(
        self,
        model: Gpt2,
        prompts: Sequence[Sequence[int]],
        *,
        on_batch: Callable[[int, int], None] | None = None,
    ) -> list[list[int]]:
        """The new tokens of each prompt, in order, on every process."""
        positions, shards = len(model.positions.value), self._layout.batch_shards
        if cut := sum(len(prompt) + self._config.max_new_tokens > positions for prompt in prompts):
            log.warning("The model's %s positions may end %s of the texts early.", positions, f"{cut:,}")
        size = min(self._batch, len(prompts))
        order = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
        written: dict[int, list[int]] = {}
        for start in range(0, len(order), size or 1):
            numbers = order[start : start + size]
            rows = self._lay_out({n: prompts[n] for n in numbers}, size + -size % shards, positions)
            new = np.asarray(self._write(model, self._layout.place_batch(rows, axis=0)))
            written |= {n: ids[ids != _NOTHING].tolist() for n, ids in zip(numbers, new, strict=False)}
            if on_batch:
                on_batch(len(written), len(prompts))
        return [written[number] for number in range(len(prompts))]

    def _lay_out(self, prompts: Mapping[int, Sequence[int]], rows: int, positions: int) -> "_Prompts":
        # Widths are powers of two, so that there are few programs to compile.
        width = min(max(1 << (max(map(len, prompts.values())) - 1).bit_length(), _NARROWEST), positions)
        laid = _Prompts(
            np.zeros((rows, width), np.int32), np.zeros(rows, np.int32), np.zeros(rows, np.uint32)
        )
        for row, (number, prompt) in enumerate(prompts.items()):
            laid.tokens[row, width - len(prompt) :], laid.lengths[row] = prompt, len(prompt)
            laid.bits[row] = hashed(self._config.seed, "sampling", number).astype(np.uint32)[0]
        shards, own = self._layout.batch_shards, list(self._layout.own_shards)
        return jax.tree.map(
            lambda x: x.reshape(shards, -1, *x.shape[1:])[own].reshape(-1, *x.shape[1:]), laid
        )


class _Prompts(NamedTuple):
    tokens: np.ndarray
    """Padded on the left, so that all rows write to the same place in the cache."""
    lengths: np.ndarray
    bits: np.ndarray


class _Progress(NamedTuple):
    steps: jax.Array
    written: jax.Array
    done: jax.Array
    last: jax.Array
    """The last block's vector for the newest token."""
    caches: list[Memory]


def _write(model: Gpt2, prompts: _Prompts, *, config: DecodeConfig, ctx: Context, end: int) -> jax.Array:
    (rows, width), positions = prompts.tokens.shape, len(model.positions.value)
    most = min(config.max_new_tokens, positions)
    allowed = jnp.where(prompts.lengths > 0, jnp.minimum(most, positions - prompts.lengths), 0)
    # Places that are not written yet lie in the future, which the causal mask hides.
    position = jnp.arange(width + most)[None] - (width - prompts.lengths[:, None])
    held = Segments((position >= 0).astype(jnp.int32), jnp.maximum(position, 0))
    # A scan would copy each layer's weights out of the stack for every token.
    blocks = model.stack.unstacked()

    def read(
        tokens: jax.Array, index: jax.Array | int, caches: list[Memory]
    ) -> tuple[jax.Array, list[Memory]]:
        asking = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, index, tokens.shape[1], axis=1), held)
        x, caches = model.embed(tokens, jnp.minimum(asking.positions, positions - 1), ctx), list(caches)
        for layer, block in enumerate(blocks):
            x, caches[layer] = block.decode(x, asking, caches[layer], held, ctx, index=index)
        return x[:, -1:], caches

    def advance(now: _Progress) -> _Progress:
        logits = vocab_logits(model.norm(now.last, ctx), model.words, None, ctx)[:, 0]
        token = choose(logits, mix(jnp.asarray(prompts.bits), now.steps), config)
        written = now.written.at[:, now.steps].set(jnp.where(now.done, _NOTHING, token))
        done = now.done | (token == end) | (now.steps + 1 >= allowed)
        return _Progress(now.steps + 1, written, done, *read(token[:, None], width + now.steps, now.caches))

    with ctx.precision():
        caches = [_empty_cache(block, rows, width + most, ctx) for block in blocks]
        nothing = jnp.full((rows, most), _NOTHING)
        start = _Progress(jnp.int32(0), nothing, allowed == 0, *read(jnp.asarray(prompts.tokens), 0, caches))
        return jax.lax.while_loop(lambda now: ~now.done.all(), advance, start).written


def _empty_cache(block: Block, rows: int, length: int, ctx: Context) -> Memory:
    sizes = block.attention.key.weight.sizes
    zeros = jnp.zeros((rows, sizes["heads"], length, sizes["head"]), ctx.dtype)
    return Memory(zeros, zeros)
