"""Promise 8: the features are the data."""

import jax
import numpy as np
import pytest
from helpers import CLS, MASK, SEP, VOCAB, bert_record, small_job

from meshloom.data.order import Order
from meshloom.data.store import encode
from meshloom.readers.formats.tfrecord import TfRecords


def read_epoch(job, epoch=0):
    """An epoch's examples, in the order of the data."""
    examples = job.batches.examples
    selection = Order(len(examples), seed=0).take(epoch * len(examples), (epoch + 1) * len(examples))
    return examples.read(selection[selection.index.argsort()])


def parts(masked, row):
    cls, *tokens, last = masked.originals[row, : masked.lengths[row]].tolist()
    assert (cls, last) == (CLS, SEP)
    return (tokens[: tokens.index(SEP)], tokens[tokens.index(SEP) + 1 :]) if SEP in tokens else (tokens,)


@pytest.mark.parametrize("shard_size", [100, 1 << 20])
def test_every_token_is_in_one_example(corpus, monkeypatch, tmp_path, shard_size):
    monkeypatch.setattr(encode, "SHARD_SIZE", shard_size)
    job = small_job(corpus, {"task.next_sentence": False, "cache": tmp_path})
    assert (len(job.batches.examples.store.shards) > 20) == (shard_size == 100)
    masked = read_epoch(job)
    documents = job.tokenizer.encode(corpus.text.read_text().split("\n\n"))
    spans = [ids[start : start + 30] for ids in documents for start in range(0, len(ids), 30)]
    assert [parts(masked, row)[0] for row in range(len(spans))] == spans
    assert len(masked.lengths) == len(spans)


def test_the_label_says_whether_the_second_text_follows_the_first(corpus, tmp_path):
    # Each document counts upwards through its own twelve words, so a token tells where it is from.
    text = "\n\n".join(
        "\n".join(f"w{d * 12 + i} w{d * 12 + i + 1} w{d * 12 + i + 2}" for i in range(0, 12, 3))
        for d in range(10)
    )
    (tmp_path / "counting.txt").write_text(text)
    job = small_job(corpus, {"data.paths": tmp_path / "counting.txt"})
    labels = []
    for epoch in range(60):
        masked = read_epoch(job, epoch)
        for row, swapped in enumerate(masked.random_next):
            a, b = (np.array(part) - VOCAB.index("w0") for part in parts(masked, row))
            assert (b[0] // 12 != a[0] // 12) if swapped else (b[0] == a[-1] + 1)
            assert b[0] % 3 == 0, "true and random second parts both start a line"
            assert len(set(b // 12)) == 1
            assert masked.type_ids[row, :15].tolist() == [False] * (len(a) + 2) + [True] * (len(b) + 1)
            labels.append(swapped)
    assert np.mean(labels) == pytest.approx(0.5, abs=0.06)


def test_masks_are_15_percent_split_80_10_10_and_fresh_each_epoch(corpus):
    job = small_job(corpus, {"data.length": 64})
    epochs = [read_epoch(job, epoch) for epoch in range(60)]
    shown, true = (
        np.concatenate([getattr(m, key)[m.predicted] for m in epochs]) for key in ("inputs", "originals")
    )
    assert len(true) / sum((m.lengths - 3).sum() for m in epochs) == pytest.approx(0.15, abs=0.005)
    assert np.mean(shown == MASK) == pytest.approx(0.8, abs=0.015)
    assert np.mean(shown == true) == pytest.approx(0.1, abs=0.015)
    assert true.min() > MASK
    assert shown.min() == MASK
    assert all((m.inputs == m.originals)[~m.predicted].all() for m in epochs)
    assert (epochs[0].predicted & epochs[1].predicted).sum() < 0.3 * epochs[0].predicted.sum()


def test_the_cap_limits_each_example(corpus):
    assert set(read_epoch(small_job(corpus, {"task.max_predictions": 2})).predicted.sum(axis=1)) == {1, 2}


def test_whole_word_masking_never_takes_part_of_a_word(corpus):
    masked = read_epoch(small_job(corpus, {"task.whole_word": True}))
    is_piece = np.char.startswith(np.array(VOCAB)[masked.originals], "##")
    joined = is_piece[:, 1:] & ~np.isin(masked.originals[:, :-1], [CLS, SEP])
    np.testing.assert_array_equal(masked.predicted[:, 1:][joined], masked.predicted[:, :-1][joined])
    assert masked.predicted[:, 1:][joined].sum() > 20
    assert masked.predicted.sum() >= 0.95 * read_epoch(small_job(corpus)).predicted.sum()


def test_a_shorter_length_truncates_records_and_drops_the_masks_outside(corpus, tmp_path):
    (tmp_path / "a").write_bytes(bert_record())
    job = small_job(corpus, {"data.paths": tmp_path / "a", "data.length": 8, "train.batch": 1})
    rows = jax.tree.map(lambda x: x[0, 0], job.batches[0].arrays)
    assert rows.tokens.ids.tolist() == [CLS, 10, MASK, SEP, 12, 13, 14, 15]
    assert rows.tokens.type_ids.tolist() == [0, 0, 0, 0, 1, 1, 1, 1]
    assert rows.indices[rows.mask].tolist() == [2]
    assert rows.labels[rows.mask].tolist() == [11]
    assert rows.is_random_next[rows.is_example].tolist() == [1]


def test_googles_records_arrive_as_written(shared, corpus, tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(VOCAB + [f"x{n}" for n in range(30_522 - len(VOCAB))]))
    settings = {"data.tokenizer": tmp_path / "vocab.txt", "data.length": 128, "model.positions": 128}
    masked = read_epoch(
        small_job(corpus, settings | {"data.paths": shared / "tfrecord/bert_pretrain_*.tfrecord"})
    )
    # The two files hold the same examples, with their features in another order.
    np.testing.assert_array_equal(masked.inputs[:60], masked.inputs[60:])
    assert masked.random_next[:60].sum() == 32
    for row, record in enumerate(TfRecords(shared / "tfrecord/bert_pretrain_a.tfrecord").records()):
        features = record.features()
        count = int(sum(features["masked_lm_weights"]))
        assert masked.inputs[row].tolist() == features["input_ids"]
        assert masked.type_ids[row].tolist() == features["segment_ids"]
        assert masked.predicted[row].nonzero()[0].tolist() == features["masked_lm_positions"][:count]
        assert masked.originals[row][masked.predicted[row]].tolist() == features["masked_lm_ids"][:count]
