"""Writing after prompts: in batches, on the mesh, in compiled loops with a key-value cache."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshloom.data.hashing import hashed
from meshloom.decode import search
from meshloom.decode.kv_cache import KVCache, Writer, blocks_of, read_next, read_prompts
from meshloom.decode.sampling import DecodeConfig
from meshloom.decode.search import NOTHING, Search
from meshloom.mesh.compiler import compiler_options
from meshloom.mesh.local import local_rows, place_batch
from meshloom.models.gpt2 import Gpt2
from meshloom.nn.context import Context

log = logging.getLogger(__name__)

_NARROWEST = 16
_FIRST_ROOM = 32  # Steps.


class _Prompts(NamedTuple):
    tokens: np.ndarray
    lengths: np.ndarray
    allowed: np.ndarray
    bits: np.ndarray


class _Progress(NamedTuple):
    steps: jax.Array
    cache: KVCache
    search: Search


class Generator:
    def __init__(
        self, config: DecodeConfig, ctx: Context, *, end: int | None, batch: int, deterministic: bool
    ) -> None:
        """`end` is the token after which a text stops."""
        assert config.max_new_tokens
        ctx = replace(ctx, layout=ctx.layout.without(*ctx.layout.axes_of("seq")))  # A step has one place.
        self._config = config
        self._layout = ctx.layout
        self._batch = batch
        self._most = config.max_new_tokens
        options = compiler_options(devices=ctx.layout.size, deterministic=deterministic)
        jit = functools.partial(jax.jit, compiler_options=options)
        begin = functools.partial(_begin, config=config, ctx=ctx, end=NOTHING if end is None else end)
        self._begin = jit(begin, static_argnames="most")
        self._go_on = jit(functools.partial(_go_on, ctx=ctx), static_argnames="until")
        self._gather = jit(lambda now: (now.written, now.done.all()), out_shardings=ctx.layout.replicated)

    def __call__(
        self,
        model: Writer,
        prompts: Sequence[Sequence[int]],
        *,
        on_batch: Callable[[int, int], None] | None = None,
    ) -> list[list[int]]:
        """The new tokens of each prompt, in order, on every process."""
        if cut := sum(self._allowed(model, len(prompt)) < self._most for prompt in prompts):
            log.warning("The model's %s positions may end %s of the texts early.", _limit(model), f"{cut:,}")
        written: dict[int, list[int]] = {}
        for numbers, rows in self._batches(model, prompts):
            new = next(ids for ids, done in self._stages(model, rows) if done)
            written |= {n: ids[ids != NOTHING].tolist() for n, ids in zip(numbers, new, strict=False)}
            if on_batch:
                on_batch(len(written), len(prompts))
        return [written[number] for number in range(len(prompts))]

    def compile(self, model: Writer, prompts: Sequence[Sequence[int]]) -> None:
        """Go through every program that these prompts can need, with nothing to write."""
        for rows in {rows.tokens.shape: rows for _, rows in self._batches(model, prompts)}.values():
            list(self._stages(model, rows._replace(allowed=0 * rows.allowed)))

    def _stages(self, model: Writer, rows: _Prompts) -> Iterator[tuple[np.ndarray, bool]]:
        """Every step reads the whole cache, so that starts small, and doubles while any text goes on."""
        most = min(self._most, _limit(model) or self._most)
        now = self._begin(model, place_batch(self._layout, rows, axis=0), most=most)
        is_small = most * self._config.beams <= 2 * _FIRST_ROOM  # And so not worth a second program.
        room = most if is_small else _FIRST_ROOM
        until = 0
        while until < most:
            until = min(room, most)
            room = 2 * room
            now = self._go_on(model, now, until=until)
            yield jax.device_get(self._gather(now.search))

    def _batches(
        self, model: Writer, prompts: Sequence[Sequence[int]]
    ) -> Iterator[tuple[list[int], _Prompts]]:
        size = min(self._batch, len(prompts))
        order = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
        for start in range(0, len(order), size or 1):
            numbers = order[start : start + size]
            rows = size + -size % self._layout.batch_shards
            yield numbers, self._lay_out(model, {n: prompts[n] for n in numbers}, rows)

    def _lay_out(self, model: Writer, prompts: Mapping[int, Sequence[int]], rows: int) -> _Prompts:
        # Widths are powers of two, so that there are few programs to compile.
        width = max(1 << (max(map(len, prompts.values())) - 1).bit_length(), _NARROWEST)
        lengths, allowed = np.zeros((2, rows), np.int32)
        laid = _Prompts(np.zeros((rows, width), np.int32), lengths, allowed, np.zeros(rows, np.uint32))
        for row, (number, prompt) in enumerate(prompts.items()):
            laid.tokens[row, width - len(prompt) :] = prompt
            lengths[row] = len(prompt)
            allowed[row] = self._allowed(model, len(prompt))
            laid.bits[row] = hashed(self._config.seed, "sampling", number).astype(np.uint32)[0]
        return local_rows(self._layout, laid)

    def _allowed(self, model: Writer, prompt: int) -> int:
        limit = _limit(model)
        return self._most if limit is None else min(self._most, limit - prompt)


def _limit(model: Writer) -> int | None:
    return len(model.positions.value) if isinstance(model, Gpt2) else None


def _begin(
    model: Writer, prompts: _Prompts, *, most: int, config: DecodeConfig, ctx: Context, end: int
) -> _Progress:
    tokens, lengths, allowed, bits = map(jnp.asarray, prompts)
    with ctx.precision():
        cache = read_prompts(model, tokens, lengths, ctx, beams=config.beams)
    return _placed(
        _Progress(jnp.int32(0), cache, search.start(allowed, bits, config, most=most, end=end)), ctx
    )


def _go_on(model: Writer, now: _Progress, *, until: int, ctx: Context) -> _Progress:
    blocks = blocks_of(model)

    def advance(now: _Progress) -> _Progress:
        logits, cache = read_next(model, blocks, now.cache, now.steps, ctx)
        found, choice = now.search.advance(logits, now.steps)
        return _placed(_Progress(now.steps + 1, cache.following(*choice), found), ctx)

    with ctx.precision():
        now = now._replace(cache=now.cache.with_room(until))
        return jax.lax.while_loop(lambda now: (now.steps < until) & ~now.search.done.all(), advance, now)


def _placed(now: _Progress, ctx: Context) -> _Progress:
    """Everything is split by prompt, and the caches also by head."""
    dims = {0: "", 4: "batch heads seq head"}
    return jax.tree.map(lambda x: ctx.constrain(x, dims.get(x.ndim, "batch")), now)
