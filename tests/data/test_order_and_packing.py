import numpy as np
import pytest
from helpers import small_job
from hypothesis import given
from hypothesis import strategies as st

from meshloom.data import order
from meshloom.data.batches import Batches, StepsByExamples
from meshloom.data.order import Order
from meshloom.data.packing import pack
from meshloom.data.shapes import MAX_SHAPES


@given(st.integers(1, 700), st.integers(0, 2**32 - 1), st.integers(0, 10**9))
def test_an_epoch_has_each_example_once(size, seed, epoch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order, "BLOCK", 8)
        patch.setattr(order, "WINDOW", 64)
        selection = Order(size, seed).take(epoch * size, (epoch + 1) * size)
    assert sorted(selection.index) == list(range(size))
    assert set(selection.epoch) == {epoch}


def test_every_example_is_as_likely_in_every_place():
    counts = np.zeros((10, 10))
    selection = Order(10, seed=0).take(0, 50_000)
    np.add.at(counts, (selection.position, selection.index), 1)
    assert np.abs(counts - 500).max() < 100


def test_a_large_corpus_is_read_in_a_bounded_number_of_blocks_from_all_over_it():
    selection = Order(10**10, seed=0).take(0, 20_000)
    blocks = np.unique(np.concatenate([selection.index, selection.random_others(2).ravel()]) // order.BLOCK)
    assert len(blocks) == order.WINDOW // order.BLOCK
    assert np.histogram(selection.index, bins=10, range=(0, 10**10))[0].min() > 1000


@given(st.lists(st.tuples(st.integers(1, 20), st.integers(0, 4), st.just(1)), min_size=1, max_size=60))
def test_packed_examples_fit_their_rows_and_never_overlap(sizes):
    sizes = np.array(sizes)
    capacity = np.array([20, 4, 3])
    packing = pack(sizes, capacity)
    assert (packing.offsets + sizes <= capacity).all()
    assert set(packing.row) == set(range(packing.rows))
    for kind in range(3):
        used = np.zeros((packing.rows, capacity[kind]))
        for row, start, size in zip(packing.row, packing.offsets[:, kind], sizes[:, kind], strict=True):
            used[row, start : start + size] += 1
        assert used.max() <= 1


def test_a_long_run_has_few_shapes_and_seeks_to_any_step(corpus):
    batches = small_job(corpus, {"train.steps": 20_000_000}).batches
    late = [batches[step].arrays for step in range(10_000_000, 10_000_200)]
    assert 1 < len({arrays.tokens.ids.shape for arrays in late}) <= MAX_SHAPES
    assert {arrays.is_example.sum() for arrays in late} == {13}


@pytest.mark.parametrize(("shards", "microbatches"), [(1, 1), (2, 1), (2, 3)])
def test_no_shard_has_more_tokens_than_its_batch_says(corpus, shards, microbatches):
    examples = small_job(corpus).batches.examples
    order = Order(len(examples), seed=0)
    options = {"shards": shards, "microbatches": microbatches, "unpadding_cost": 0.0}
    batches = Batches(examples, order, StepsByExamples(13, 13 * 10**6), **options)
    batches.shapes = batches.shapes[:-1]  # So that some steps overflow.
    late = [batches[step] for step in range(1000, 1200)]
    width = examples.capacity[0]
    most_planned = min(batches.shapes[-1].tokens, default=batches.shapes[-1].rows * width)
    assert {bool(batch.max_fills) for batch in late} == {False, True}
    for batch in late:
        is_real = batch.arrays.tokens.mask
        fills = is_real.reshape(len(is_real), shards, -1).mean(axis=-1)
        assert fills.max() <= min(batch.max_fills, default=1)
        assert batch.arrays.is_example.sum() == 13
        computed = is_real[0].size // shards * min(batch.max_fills, default=1)
        assert round(computed) <= max(most_planned, width)


def test_epochs_end_with_a_short_batch(corpus):
    batches = small_job(corpus, {"train.epochs": 2}).batches
    sizes = [batch.arrays.is_example.sum() for batch in batches]
    assert sum(sizes) == 2 * len(batches.examples)
    assert sizes[-1] < 13


def test_2048_examples_over_64_devices_fill_85_percent_of_the_slots(shared, corpus):

    settings = {"data.paths": shared / "wikitext-2/wiki.valid.raw.gz", "data.tokenizer": None}
    examples = small_job(corpus, settings | {"data.length": 128, "model.positions": 128}).batches.examples
    batches = Batches(examples, Order(len(examples), seed=0), StepsByExamples(2048, 2048 * 5), shards=64)
    assert min((batch.arrays.tokens.segment_ids > 0).mean() for batch in batches) >= 0.85
