"""Generating after prompts: in batches, on the mesh, in compiled loops with a key-value cache."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from meshloom.data.hashing import hashed
from meshloom.data.shapes import round_width
from meshloom.decode.kv_cache import KVCache, next_logits, prefill
from meshloom.decode.processors import NO_TOKEN
from meshloom.decode.search import Search, start_search
from meshloom.decode.stop_strings import StopStrings
from meshloom.decode.strategy import Strategy
from meshloom.decode.weights import for_decoding
from meshloom.errors import NotFiniteError, require
from meshloom.mesh.compiler import jit_on
from meshloom.mesh.local import local_rows, place_batch
from meshloom.models.config import ModelConfig
from meshloom.models.generative import Generative
from meshloom.nn.context import Context
from meshloom.tokenization.token_bytes import token_bytes
from meshloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_MIN_WIDTH = 16
_FIRST_CAPACITY = 32  # Steps.
_STREAM_CAPACITY = 256  # Someone waits for each compilation there, so fewer and larger shapes are better.


class _Prompts(NamedTuple):
    ids: np.ndarray
    lengths: np.ndarray
    max_new_tokens: np.ndarray
    random_bits: np.ndarray


class _State(NamedTuple):
    steps: jax.Array
    cache: KVCache
    search: Search
    is_finite: jax.Array


class Generator:
    def __init__(
        self,
        strategy: Strategy,
        model: ModelConfig,
        tokenizer: Tokenizer,
        ctx: Context,
        *,
        seed: int,
        batch: int,
        deterministic: bool,
    ) -> None:
        ctx = replace(ctx, layout=ctx.layout.without(*ctx.layout.axes_of("seq")))  # A step has one position.
        self._strategy = strategy
        self._ctx = ctx
        self._layout = ctx.layout
        self._seed = seed
        self._batch = batch
        self._positions = model.max_length
        self._continues_prompt = model.structure == "decoder"
        strings = strategy.stop_strings
        stop_strings = StopStrings(strings, token_bytes(tokenizer)) if strings else None
        jit = functools.partial(jit_on, ctx.layout, deterministic=deterministic)
        start = functools.partial(
            _start,
            strategy=strategy,
            stop_strings=stop_strings,
            continues_prompt=self._continues_prompt,
            ctx=ctx,
        )
        self._start = jit(start, static_argnames="max_steps")
        self._decode = jit(functools.partial(_decode, ctx=ctx), static_argnames="until")
        self._decode_in_place = jit(
            functools.partial(_decode, ctx=ctx), static_argnames="until", donate_argnums=1
        )
        self._grow = jit(functools.partial(_grow, ctx=ctx), static_argnames="until")
        self._gather = jit(
            lambda search, is_finite: (search.ids, search.done.all(), is_finite.all()),
            out_shardings=ctx.layout.replicated,
        )

    def __call__(
        self,
        model: Generative,
        prompts: Sequence[Sequence[int]],
        *,
        on_batch: Callable[[int, int], None] | None = None,
        first_number: int = 0,
    ) -> list[list[int]]:
        """The new tokens of each prompt, in order, on every process. Its number decides what is sampled."""
        self.check(prompts)
        lengths = list(map(len, prompts))
        limited = sum(self._new_tokens_after(length) < self._wanted_after(length) for length in lengths)
        if limited:
            log.warning(
                "The model's %s positions may end %s of the texts early.",
                f"{self._positions:,}",
                f"{limited:,}",
            )
        model = for_decoding(model, self._ctx)
        generated: dict[int, list[int]] = {}
        for numbers, batch in self._batches(prompts, first_number):
            rows = next(ids for ids, done in self._stages(model, batch) if done)
            generated |= {n: ids[ids != NO_TOKEN].tolist() for n, ids in zip(numbers, rows, strict=False)}
            if on_batch:
                on_batch(len(generated), len(prompts))
        return [generated[number] for number in range(len(prompts))]

    def stream(self, model: Generative, prompt: Sequence[int], *, number: int) -> Iterator[list[int]]:
        """The new tokens so far, after each. A beam search has none to show before its end."""
        if self._strategy.num_beams > 1:
            yield from self(model, [prompt], first_number=number)
            return
        self.check([prompt])
        model = for_decoding(model, self._ctx)
        batch = self._collate({number: prompt}, self._layout.batch_shards, least=_STREAM_CAPACITY)
        max_steps = self._new_tokens_after(0)
        state = self._start(model, place_batch(self._layout, batch, axis=0), max_steps=max_steps)
        capacity = 0
        for steps in range(1, max_steps + 1):
            if steps > capacity:
                capacity = min(2 * max(capacity, _STREAM_CAPACITY), max_steps)
                state = self._grow(state, until=capacity)
            state = self._decode_in_place(model, state, steps, until=capacity)
            [ids, *_], done = self._results(state)
            yield ids[ids != NO_TOKEN].tolist()
            if done:
                return

    def check(self, prompts: Sequence[Sequence[int]]) -> None:
        for number, prompt in enumerate(prompts):
            require(
                self._wanted_after(len(prompt)) > 0,
                f"The model's generation settings have a max_length of {self._strategy.max_length}, which "
                f"leaves nothing to generate after prompt {number + 1:,}, of {len(prompt):,} tokens. Set "
                "--max-new-tokens, or for a run, decode.max_new_tokens.",
            )

    def compile(self, model: Generative, prompts: Sequence[Sequence[int]]) -> None:
        """Go through every program that these prompts can need, with nothing to generate."""
        model = for_decoding(model, self._ctx)
        by_shape = {batch.ids.shape: batch for _, batch in self._batches(prompts)}
        for batch in by_shape.values():
            list(self._stages(model, batch._replace(max_new_tokens=0 * batch.max_new_tokens)))

    def _stages(self, model: Generative, batch: _Prompts) -> Iterator[tuple[np.ndarray, bool]]:
        """Every step reads the whole cache, so that starts small, and doubles while any text goes on."""
        max_steps = self._new_tokens_after(0)
        state = self._start(model, place_batch(self._layout, batch, axis=0), max_steps=max_steps)
        # A small cache is not worth a second program.
        is_small = max_steps * self._strategy.num_beams <= 2 * _FIRST_CAPACITY
        capacity = max_steps if is_small else _FIRST_CAPACITY
        until = 0
        while until < max_steps:
            until = min(capacity, max_steps)
            capacity *= 2
            state = self._decode(model, state, until=until)
            yield self._results(state)

    def _results(self, state: _State) -> tuple[np.ndarray, bool]:
        """The ids so far, and whether all the texts have ended."""
        ids, done, is_finite = jax.device_get(self._gather(state.search, state.is_finite))
        if not is_finite:
            raise NotFiniteError("output")
        return ids, done

    def _batches(
        self, prompts: Sequence[Sequence[int]], first_number: int = 0
    ) -> Iterator[tuple[list[int], _Prompts]]:
        size = min(self._batch, len(prompts))
        rows = size + -size % self._layout.batch_shards
        longest_first = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
        for start in range(0, len(prompts), size or 1):
            numbers = longest_first[start : start + size]
            yield numbers, self._collate({first_number + number: prompts[number] for number in numbers}, rows)

    def _collate(self, prompts: Mapping[int, Sequence[int]], rows: int, least: int = _MIN_WIDTH) -> _Prompts:
        width = round_width(max(map(len, prompts.values())), least=least)
        batch = _Prompts(
            ids=np.zeros((rows, width), np.int32),
            lengths=np.zeros(rows, np.int32),
            max_new_tokens=np.zeros(rows, np.int32),
            random_bits=np.zeros(rows, np.uint32),
        )
        for row, (number, prompt) in enumerate(prompts.items()):
            batch.ids[row, width - len(prompt) :] = prompt
            batch.lengths[row] = len(prompt)
            batch.max_new_tokens[row] = self._new_tokens_after(len(prompt))
            batch.random_bits[row] = hashed(self._seed, "sampling", number).astype(np.uint32)[0]
        return local_rows(self._layout, batch)

    def _wanted_after(self, prompt_length: int) -> int:
        if self._strategy.max_new_tokens:
            return self._strategy.max_new_tokens
        assert self._strategy.max_length
        return self._strategy.max_length - (prompt_length if self._continues_prompt else 1)

    def _new_tokens_after(self, prompt_length: int) -> int:
        """As many as are wanted and have positions."""
        free = self._positions - (prompt_length if self._continues_prompt else 0)
        return min(self._wanted_after(prompt_length), free)


def _start(
    model: Generative,
    prompts: _Prompts,
    *,
    max_steps: int,
    strategy: Strategy,
    stop_strings: StopStrings | None,
    continues_prompt: bool,
    ctx: Context,
) -> _State:
    ids, lengths, max_new_tokens, random_bits = map(jnp.asarray, prompts)
    with ctx.precision():
        cache = prefill(model, ids, lengths, ctx, beams=strategy.num_beams)
    if strategy.decoder_start_token_id is not None:
        cache = replace(cache, next_ids=jnp.full_like(cache.next_ids, strategy.decoder_start_token_id))
    width = ids.shape[1]
    ids = jnp.where(jnp.arange(width)[None] < width - lengths[:, None], NO_TOKEN, ids)
    search = start_search(
        strategy,
        stop_strings,
        prompts=ids,
        prefixes=ids if continues_prompt else cache.next_ids[:, :1],
        max_new_tokens=max_new_tokens,
        random_bits=random_bits,
        max_steps=max_steps,
    )
    return _constrained(_State(jnp.int32(0), cache, search, jnp.ones_like(search.done)), ctx)


def _decode(
    model: Generative, state: _State, pause: jax.Array | None = None, *, until: int, ctx: Context
) -> _State:
    """With a cache for `until` steps, and up to that step or the `pause`."""
    blocks = model.decoder_blocks()

    def goes_on(state: _State) -> jax.Array:
        return (state.steps < (until if pause is None else pause)) & ~state.search.done.all()

    def advance(state: _State) -> _State:
        logits, cache = next_logits(model, blocks, state.cache, state.steps, ctx)
        search, (parents, ids) = state.search.advance(logits, state.steps)
        are_numbers = (logits < jnp.inf).all(axis=(1, 2))  # Minus infinity only rules a token out.
        is_finite = state.is_finite & (are_numbers | state.search.done)
        return _constrained(_State(state.steps + 1, cache.reordered(parents, ids), search, is_finite), ctx)

    with ctx.precision():
        return jax.lax.while_loop(goes_on, advance, state._replace(cache=state.cache.grown(until)))


def _grow(state: _State, *, until: int, ctx: Context) -> _State:
    return _constrained(state._replace(cache=state.cache.grown(until)), ctx)


def _constrained(state: _State, ctx: Context) -> _State:
    """Everything is split by prompt, and the keys and values also by head."""
    dims = {0: "", 4: "batch heads seq head"}
    return jax.tree.map(lambda x: ctx.constrain(x, dims.get(x.ndim, "batch")), state)
