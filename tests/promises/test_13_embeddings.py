"""Promises 12 and 13 for `embed` and `rerank`: vectors, scores and losses are sentence-transformers' own."""

import itertools
import json

import numpy as np
import pytest
from helpers import losses
from labelled import text, write_lines

import meshloom as ml
from meshloom.retrieve.index import Index

st = pytest.importorskip("sentence_transformers")
torch = pytest.importorskip("torch")
peers = pytest.importorskip("peers")

from sentence_transformers.sentence_transformer import losses as their_losses  # noqa: E402
from sentence_transformers.sentence_transformer import modules  # noqa: E402

TEXTS = [text(n, 14) for n in range(1, 12)]
TRIPLETS = [
    {"query": f"w{n} w1", "positive": f"w{n + 20} {TEXTS[n]}", "negative": f"w{n + 40}"} for n in range(8)
]
PROMPTS = {"query": "w1 w2 ", "document": "w3 ", "passage": "w6 w7 ", "topic": "w4 "}
NO_DROPOUT = {"model.dropout": 0, "model.attention_dropout": 0}
BRIEF = {"steps": 2, "batch": 8, "lr": 0.01, "devices": 1}


def save_model(folder, family, pooling, *layers, include_prompt=True, **options):
    peers.make(family, "Model", folder / "body")
    body = modules.Transformer(str(folder / "body"), max_seq_length=12, query_length=9, document_length=24)
    body.tokenizer.pad_token = body.tokenizer.pad_token or body.tokenizer.eos_token
    parts = [body, modules.Pooling(16, pooling, include_prompt=include_prompt), *layers]
    model = st.SentenceTransformer(modules=parts, device="cpu", **options).eval()
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model", model


def assert_same_vectors(ours, theirs):
    model = ml.load(ours, devices=1)
    by_role = {"query": theirs.encode_query, "document": theirs.encode_document}
    for name in (None, *theirs.prompts):
        expected = by_role.get(name, theirs.encode)(TEXTS, prompt_name=name)
        np.testing.assert_allclose(model.embed(TEXTS, prompt_name=name), expected, atol=1e-4, err_msg=name)


def load(folder):
    return st.SentenceTransformer(str(folder), device="cpu")


@pytest.mark.system
def test_every_pooling_with_dense_layers_and_prompts(tmp_path, cli):
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    layers = [
        modules.Dense(96, 12),
        modules.Dense(12, 9, bias=False, activation_function=None),
        modules.Normalize(),
    ]
    options = {"prompts": PROMPTS, "default_prompt_name": "topic", "truncate_dim": 7}
    folder, model = save_model(tmp_path, "Bert", modes, *layers, include_prompt=False, **options)
    assert_same_vectors(folder, model)
    assert not cli("predict", folder, *TEXTS, "--out", tmp_path / "a.npy", "--devices", 1)[0]
    np.testing.assert_allclose(np.load(tmp_path / "a.npy"), model.encode(TEXTS), atol=1e-4)
    ml.index([{"text": each} for each in TEXTS], encoder=folder, out=tmp_path / "index", devices=1)
    expected = model.encode_document(TEXTS, normalize_embeddings=True)
    np.testing.assert_allclose(Index.open(str(tmp_path / "index")).vectors, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "pooling", "lora"),
    [
        pytest.param("Bert", "mean", None, marks=pytest.mark.system),
        pytest.param("Qwen3", "lasttoken", 2, marks=pytest.mark.system),
        *(
            pytest.param(family, pooling, lora, marks=pytest.mark.exhaustive)
            for family, pooling in [("Roberta", "cls"), ("ModernBert", "max"), ("GPT2", "weightedmean")]
            for lora in (None, 2)
        ),
    ],
)
def test_a_run_has_their_first_loss_and_its_export_their_vectors(tmp_path, family, pooling, lora):
    folder, model = save_model(tmp_path, family, pooling, modules.Dense(16, 12), prompts=PROMPTS)
    data = write_lines(tmp_path / "a.jsonl", TRIPLETS)
    settings = NO_DROPOUT | {"task.matryoshka": "6", "task.query_prompt": "w5 "}
    run = ml.run(
        ml.recipes.embed(init=folder, data=data, lora=lora, out=tmp_path / "run", set=settings, **BRIEF)
    )

    loss = their_losses.MatryoshkaLoss(model, their_losses.MultipleNegativesRankingLoss(model), [12, 6])
    prompts = {"query": "w5 ", "positive": "w3 ", "negative": "w3 "}
    features = [
        model.preprocess(
            [each[key] for each in TRIPLETS],
            prompt=prompts[key],
            task="query" if key == "query" else "document",
        )
        for key in prompts
    ]
    assert losses(run.out)[0] == pytest.approx(loss(features, None).item(), rel=1e-4)

    trained = load(run.out / "export")
    assert trained.prompts == PROMPTS | {"query": "w5 "}
    assert np.abs(trained.encode(TEXTS) - model.encode(TEXTS)).max() > 0.01
    assert torch.equal(trained[2].linear.weight, model[2].linear.weight) == bool(lora)
    assert_same_vectors(run.out, trained)
    ml.export(run.out, tmp_path / "again")
    others = [tmp_path / "again", *[run.out / "adapter"] * bool(lora)]
    for other in others:
        np.testing.assert_allclose(load(other).encode(TEXTS), trained.encode(TEXTS), atol=1e-4)
        np.testing.assert_allclose(ml.load(other, devices=1).embed(TEXTS), trained.encode(TEXTS), atol=1e-4)
    ml.index([{"text": each} for each in TEXTS], encoder=run.out, out=tmp_path / "index", devices=1)
    expected = trained.encode_document(TEXTS, normalize_embeddings=True)
    np.testing.assert_allclose(Index.open(str(tmp_path / "index")).vectors, expected, atol=1e-4)


def test_an_embedding_model_may_have_kept_its_head_for_masked_words(tmp_path):
    folder, _ = save_model(tmp_path, "Roberta", "mean")
    peers.make("Roberta", "ForMaskedLM", tmp_path / "with-head")
    for name in ("config.json", "model.safetensors"):
        (tmp_path / "with-head" / name).replace(folder / name)
    expected = load(folder).encode(TEXTS)
    np.testing.assert_allclose(ml.load(folder, devices=1).embed(TEXTS), expected, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("family", "head"), [("Llama", "ForCausalLM"), ("Roberta", "ForMaskedLM")])
def test_a_model_without_the_files_is_pooled_as_they_pool_it(tmp_path, family, head):
    peers.make(family, head, tmp_path / "model")
    theirs = load(tmp_path / "model")
    theirs.tokenizer.pad_token = theirs.tokenizer.pad_token or theirs.tokenizer.eos_token
    assert_same_vectors(tmp_path / "model", theirs)
    (tmp_path / "model/chat_template.jinja").write_text(
        "{% for m in messages %}w9 {{ m.content }}{% endfor %}"
    )
    data = write_lines(tmp_path / "a.jsonl", TRIPLETS)
    run = ml.run(ml.recipes.embed(init=tmp_path / "model", data=data, out=tmp_path / "run", **BRIEF))
    assert_same_vectors(run.out / "export", load(run.out / "export"))


@pytest.mark.parametrize(
    ("family", "activation"),
    [
        pytest.param("Bert", "Identity", marks=pytest.mark.system),
        pytest.param("Qwen3", "Sigmoid", marks=pytest.mark.exhaustive),
    ],
)
def test_a_reranker_has_their_binary_loss_and_its_export_their_scores(tmp_path, family, activation):
    peers.make(family, "ForSequenceClassification", tmp_path / "body", num_labels=1)
    model = st.CrossEncoder(
        str(tmp_path / "body"), activation_fn=getattr(torch.nn, activation)(), device="cpu"
    )
    model.tokenizer.pad_token = model.tokenizer.pad_token or model.tokenizer.eos_token
    model.save(str(tmp_path / "model"), create_model_card=False)
    rows = [{"query": TEXTS[n % 2], "document": TEXTS[n + 2], "label": n % 3 % 2} for n in range(8)]
    pairs = [(row["query"], row["document"]) for row in rows]
    options = {"init": tmp_path / "model", "data": rows, "out": tmp_path / "run", "length": 16, **BRIEF}
    run = ml.run(ml.recipes.rerank(**options, set=NO_DROPOUT))

    model.max_seq_length = 16
    logits = model.predict(pairs, activation_fn=torch.nn.Identity(), convert_to_tensor=True, batch_size=1)
    labels = torch.tensor([float(row["label"]) for row in rows])
    expected = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).item()
    assert losses(run.out)[0] == pytest.approx(expected, rel=1e-4)
    assert ml.evaluate(tmp_path / "model", rows, length=16, devices=1)["loss"] == pytest.approx(
        expected, rel=1e-4
    )

    trained = st.CrossEncoder(str(run.out / "export"), device="cpu")
    assert type(trained.activation_fn).__name__ == activation
    scores = [each["prediction"] for each in ml.predict(run.out / "export", rows, devices=1)]
    np.testing.assert_allclose(scores, trained.predict(pairs), atol=1e-4)


@pytest.fixture
def cross_encoder(tmp_path):
    peers.make("Bert", "ForSequenceClassification", tmp_path / "body", num_labels=1)
    st.CrossEncoder(str(tmp_path / "body"), device="cpu").save(
        str(tmp_path / "model"), create_model_card=False
    )
    return tmp_path / "model"


def change(file, changes):
    stated = json.loads(file.read_text())
    file.write_text(json.dumps(stated + changes if isinstance(changes, list) else stated | changes))


def test_their_cross_encoder_reranks_queries_and_classifies_other_pairs(cross_encoder):
    change(cross_encoder / "sentence_bert_config.json", {"max_seq_length": 8})
    pairs = list(itertools.pairwise(TEXTS))
    model = ml.load(cross_encoder, devices=1)
    scores = [each["prediction"] for each in model.predict([{"query": a, "document": b} for a, b in pairs])]
    np.testing.assert_allclose(
        scores, st.CrossEncoder(str(cross_encoder), device="cpu").predict(pairs), atol=1e-4
    )
    others = [{"premise": a, "hypothesis": b, "label": len(a) / 7} for a, b in pairs]
    assert "ndcg_at_10" not in model.evaluate(others)
    assert "for rerank" in repr(ml.load(cross_encoder, devices=1, index="anywhere"))


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "modality_config is"),
        ("config_sentence_transformers.json", {"default_prompt_name": "a"}, "default_prompt_name is"),
        ("config_sentence_transformers.json", {"activation_fn": "torch.nn.Tanh"}, "activation_fn is"),
        ("modules.json", [{"type": "sentence_transformers.models.Pooling", "path": "1"}], "with Pooling"),
    ],
)
def test_what_a_reranker_does_not_honour_is_refused_by_name(cross_encoder, file, changes, named):
    change(cross_encoder / file, changes)
    with pytest.raises(ml.InputError, match=named):
        ml.recipes.rerank(init=cross_encoder)


@pytest.mark.exhaustive
@pytest.mark.parametrize("changes", [{}, {"modality_config": {"message": {}}}])
def test_a_language_model_that_they_saved_still_generates(tmp_path, changes):
    peers.make("Llama", "ForCausalLM", tmp_path / "lm", tie_word_embeddings=True)
    load(tmp_path / "lm").save(str(tmp_path / "model"), create_model_card=False)
    change(tmp_path / "model/sentence_bert_config.json", changes)
    ours, expected = (ml.load(tmp_path / name, devices=1, max_new_tokens=3) for name in ("model", "lm"))
    assert ours.generate("w1") == expected.generate("w1")
    assert ours.score("w1", " w2") == expected.score("w1", " w2")


@pytest.mark.exhaustive
def test_a_further_dense_layer_starts_fresh_and_pickled_ones_are_refused(tmp_path):
    folder, _ = save_model(tmp_path, "Bert", "mean", modules.Dense(16, 12))
    config = ml.recipes.embed(init=folder, data=TRIPLETS, set={"task.dense": "12:tanh,8"}, **BRIEF)
    run = ml.run(config.override({"out": tmp_path / "run"}))
    assert load(run.out / "export").encode(TEXTS).shape == (len(TEXTS), 8)
    (folder / "2_Dense/model.safetensors").rename(folder / "2_Dense/pytorch_model.bin")
    with pytest.raises(ml.InputError, match="lacks 2_Dense"):
        ml.run(config.override({"out": tmp_path / "other"}))
