"""The same weights give the same numbers as in `transformers`."""

import functools
import json

import jax
import numpy as np
import pytest
from helpers import small_job, to_tensors

from meshloom.data.packing import one_per_row
from meshloom.training.metrics import report
from meshloom.training.step import gradient

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize(
    "settings",
    [
        {"execution.mesh": "fsdp=2,tensor=2"},
        {"model.activation": "gelu_new", "data.length": 150, "model.positions": 150, "model.vocab": 140},
    ],
    ids=["sharded", "long"],
)
def test_logits_loss_and_gradients_agree(corpus, tmp_path, settings):
    job = small_job(corpus, settings)
    random = np.random.default_rng(0)
    # Fresh biases and norms are all alike, and would hide a mix-up between them.
    model = jax.tree.map(lambda x: x + random.normal(0, 0.1, x.shape).astype("f4"), job.initial_state().model)
    job.export(model, tmp_path)
    theirs, loading = transformers.BertForPreTraining.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading.values())

    examples = job.batches.examples
    selection, _ = job.batches.plan(0)
    masked = examples.read(selection)
    real = np.arange(job.config.data.length) < masked.lengths[:, None]
    expected = theirs.eval()(
        input_ids=torch.tensor(masked.inputs),
        token_type_ids=torch.tensor(masked.type_ids).long(),
        attention_mask=torch.tensor(real).long(),
        labels=torch.tensor(np.where(masked.predicted, masked.originals, -100)),
        next_sentence_label=torch.tensor(masked.random_next).long(),
    )
    expected.loss.backward()

    @jax.jit
    def logits(model, rows):
        hidden = model.encoder(rows.tokens, job.ctx)
        return model.word_logits(hidden, job.ctx), model.pair_logits(hidden[:, :1], job.ctx)[:, 0]

    words, pairs = map(
        np.asarray, logits(model, examples.collate(selection, one_per_row(examples.sizes(selection)), 14))
    )
    their_words = expected.prediction_logits.detach().numpy()
    np.testing.assert_allclose(words[:13, :, : job.config.model.vocab][real], their_words[real], atol=1e-4)
    np.testing.assert_allclose(pairs[:13], expected.seq_relationship_logits.detach().numpy(), atol=1e-4)

    grads, metrics = jax.jit(functools.partial(gradient, loss=job.loss, ctx=job.ctx))(
        model, job.batches[0].arrays
    )
    figures = report(jax.device_get(metrics))
    assert figures["loss"] == pytest.approx(expected.loss.item(), abs=1e-4)
    assert figures["accuracy"] == pytest.approx(
        (their_words.argmax(-1) == masked.originals)[masked.predicted].mean()
    )
    assert figures["nsp_accuracy"] == pytest.approx((pairs[:13].argmax(-1) == masked.random_next).mean())
    ours = to_tensors(job.config.model, grads, "pretraining", job.layout)
    assert set(ours) == {name for name, _ in theirs.named_parameters()}
    for name, parameter in theirs.named_parameters():
        np.testing.assert_allclose(ours[name], parameter.grad.numpy(), atol=1e-5, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("lowercase", [True, False])
def test_an_exported_tokenizer_gives_the_same_ids(corpus, tmp_path, lowercase):
    text = "Crème Brûlée in 東京, twice: crème brûlée!"
    (tmp_path / "text").write_text(text)
    settings = {"data.paths": tmp_path / "text", "data.tokenizer": None, "data.lowercase": lowercase}
    tokenizer = small_job(corpus, settings).tokenizer
    tokenizer.save(tmp_path / "saved")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert theirs(text)["input_ids"] == [2, *tokenizer.encode([text])[0], 3]
    assert json.loads((tmp_path / "saved/tokenizer_config.json").read_text())["do_lower_case"] is lowercase
