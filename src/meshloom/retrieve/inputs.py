"""Texts as an embedding model or a reranker takes them: their tokens, and batches of those."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from meshloom.data.hashing import Ints
from meshloom.data.packing import Packing, ragged_indices
from meshloom.mesh.cpu_memory import keeping_freed_memory
from meshloom.mesh.layout import Layout
from meshloom.mesh.local import local_rows, place_batch
from meshloom.models.config import ModelConfig
from meshloom.nn.inputs import Tokens
from meshloom.pretrained.sentence.config import SentenceConfig
from meshloom.tokenization.template import Template
from meshloom.tokenization.tokenizer import Tokenizer


class TextInput(NamedTuple):
    ids: list[int]
    type_ids: list[int]
    position: int
    """Of the first token that is pooled, or of the one that a classifier reads."""
    is_truncated: bool


def encode_texts(
    texts: Sequence[str], tokenizer: Tokenizer, config: SentenceConfig, *, prompt: str, length: int
) -> list[TextInput]:
    """Each text already starts with the `prompt`."""
    if config.lowercase:
        prompt = prompt.lower()
        texts = [text.lower() for text in texts]
    template = Template(tokenizer, pair=False)
    start = 0
    if prompt and not config.include_prompt:
        [ids] = tokenizer.encode([prompt], count=False)
        start = template(ids).starts[0] + len(ids)
    inputs = []
    for whole in tokenizer.encode(texts):
        ids = template(*template.truncate([whole], length)).ids or [tokenizer.special("eos")]
        inputs.append(TextInput(ids, [], min(start, len(ids) - 1), len(whole) + template.overhead > length))
    return inputs


def encode_pairs(
    pairs: Sequence[tuple[str, str]], tokenizer: Tokenizer, model: ModelConfig, *, length: int
) -> list[TextInput]:
    template = Template(tokenizer, pair=True)
    texts = list(dict.fromkeys(text for pair in pairs for text in pair))
    encoded = dict(zip(texts, tokenizer.encode(texts), strict=True))
    inputs = []
    for pair in pairs:
        whole = [encoded[text] for text in pair]
        kept = template.truncate(whole, length)
        ids, type_ids, _ = template(*kept)
        ids = ids or [tokenizer.special("eos")]
        position = 0 if model.structure == "encoder" else len(ids) - 1  # Only that has seen all the others.
        inputs.append(TextInput(ids, type_ids, position, kept != whole))
    return inputs


def sizes_of(inputs: Sequence[TextInput]) -> Ints:
    """What each takes of a row: its tokens, and a slot for its output."""
    return np.array([(len(each.ids), 1) for each in inputs])


@keeping_freed_memory()
def packed_outputs(
    function: Callable[[Tokens, jax.Array], jax.Array],
    inputs: Sequence[TextInput],
    packing: Packing,
    layout: Layout,
    *,
    shape: tuple[int, int],
    slots: int,
) -> np.ndarray:
    """One for each input. `function` takes tokens of this `shape`, and the index to read for each slot."""
    text, position = ragged_indices(sizes_of(inputs)[:, 0])
    offset, slot = packing.offsets.T
    rows, width = shape
    padded_rows = packing.rows + -packing.rows % rows
    token_slots = packing.slots(0, (padded_rows, width), text, position)
    tokens = Tokens(
        token_slots.fill(np.concatenate([each.ids for each in inputs])),
        token_slots.fill(slot[text] + 1),
        token_slots.fill(position),
        token_slots.fill(np.concatenate([each.type_ids or [0] * len(each.ids) for each in inputs])),
    )
    text_slots = packing.slots(1, (padded_rows, slots), np.arange(len(inputs)), 0)
    indices = text_slots.fill(offset + [each.position for each in inputs])
    outputs = []
    for start in range(0, padded_rows, rows):
        batch = jax.tree.map(operator.itemgetter(slice(start, start + rows)), (tokens, indices))
        outputs.append(function(*place_batch(layout, local_rows(layout, batch), axis=0)))
    return np.concatenate(jax.device_get(outputs))[packing.row, slot]
