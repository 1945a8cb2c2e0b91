"""Promise 12: logits, gradients and generated text match `transformers`."""

import csv
import functools
import json

import jax
import numpy as np
import pytest
from helpers import to_tensors
from labelled import text, tiny_config
from peers import DECODERS, LM_HEADS, SHAPES, SPARSE, load, make, torch, transformers

import meshloom as ml
from meshloom.decode.sampling import choose
from meshloom.decode.strategy import Strategy
from meshloom.jobs.task_job import task_job
from meshloom.nn import log_probs
from meshloom.nn.dropout import mix
from meshloom.training.metrics import report
from meshloom.training.step import gradient

TAGS = ["O", "B-PER", "I-PER", "B-LOC"]


def slow(*cases, mark=pytest.mark.system):
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=mark) for case in cases]


def rare(*cases):
    return slow(*cases, mark=pytest.mark.exhaustive)


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def tokenizer_of(folder, **options):
    return functools.partial(
        transformers.AutoTokenizer.from_pretrained(folder, **options), return_tensors="pt"
    )


@pytest.mark.parametrize(
    "family", [*SHAPES, *slow("ModernBert", "Bart"), *rare("Albert", *DECODERS, *SPARSE)]
)
def test_pairs_are_truncated_and_classified_alike(family, labelled, tmp_path):
    theirs = make(family, "ForSequenceClassification", tmp_path, labels=["no", "yes", "maybe"])
    ours = ml.predict(tmp_path, labelled / "pairs.csv", length=21, devices=1)
    tokenizer = tokenizer_of(tmp_path)
    rows = list(csv.reader((labelled / "pairs.csv").read_text().splitlines()))[1:]
    for (first, second, _), predicted in zip(rows, ours, strict=True):
        chances = theirs(**tokenizer(first, second, truncation=True, max_length=21)).logits[0].softmax(-1)
        assert predicted["prediction"] == theirs.config.id2label[chances.argmax().item()]
        assert predicted["score"] == pytest.approx(chances.max().item(), abs=1e-5)


@pytest.mark.parametrize(
    "family", ["Bert", "Roberta", "GPT2", "Llama", *rare("Albert", "ModernBert", "Qwen3", "Gemma2")]
)
def test_an_export_tags_words_by_their_first_pieces_alike(family, labelled, tmp_path):
    make(family, "ForTokenClassification", tmp_path / "in", labels=TAGS)
    loop = ml.Loop(tiny_config(labelled, "tag", init=tmp_path / "in"))
    loop.export(tmp_path / "out")
    theirs = load("AutoModelForTokenClassification", tmp_path / "out")
    tokenizer = tokenizer_of(tmp_path / "out")
    (tmp_path / "texts.txt").write_text("".join(text(n, 8) + "\n" for n in range(9)))
    for predicted in ml.predict(tmp_path / "out", tmp_path / "texts.txt", length=64, devices=1):
        inputs = tokenizer(predicted["words"], is_split_into_words=True)
        firsts = [inputs.word_ids().index(word) for word in range(len(predicted["words"]))]
        assert predicted["prediction"] == [TAGS[n] for n in theirs(**inputs).logits[0, firsts].argmax(-1)]


@pytest.mark.parametrize("family", ["DistilBert", "Roberta", *rare("Albert", "ModernBert")])
def test_the_best_answer_is_the_best_of_all_spans_in_their_windows(family, labelled, tmp_path):
    theirs = make(family, "ForQuestionAnswering", tmp_path)
    settings = {"task.overlap": 5, "task.max_answer": 4, "task.no_answer": True}
    ours = ml.predict(tmp_path, labelled / "squad.json", length=40, devices=1, set=settings)
    paragraphs = json.loads((labelled / "squad.json").read_text())["data"][0]["paragraphs"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for paragraph, predicted in zip(paragraphs[:12], ours, strict=False):
        context = paragraph["context"]
        spans = []
        silences = []
        asked, whole = (
            tokenizer.backend_tokenizer.encode(each, add_special_tokens=False)
            for each in (paragraph["qas"][0]["question"], context)
        )
        whole.truncate(40 - len(asked) - tokenizer.num_special_tokens_to_add(pair=True), stride=5)
        for part in (whole, *whole.overflowing):
            window = tokenizer.backend_tokenizer.post_process(asked, part)
            types = {"token_type_ids": torch.tensor([window.type_ids])} if family == "Albert" else {}
            output = theirs(torch.tensor([window.ids]), **types)
            starts = output.start_logits[0].tolist()
            ends = output.end_logits[0].tolist()
            inside = range(len(window) - 1 - len(part), len(window) - 1)
            silences.append(starts[0] + ends[0])
            spans += [
                (starts[a] + ends[b], context[window.offsets[a][0] : window.offsets[b][1]])
                for a in inside
                for b in inside
                if 0 <= b - a < 4
            ]
        logit, answer = max(spans)
        assert predicted["no_answer_odds"] == pytest.approx(min(silences) - logit, abs=1e-4)
        assert predicted["prediction"].strip() == ("" if min(silences) > logit else answer.strip())


@pytest.mark.parametrize("family", ["Roberta", "DistilBert", *rare("Albert", "ModernBert")])
def test_pretraining_goes_on_from_the_same_masked_word_logits(family, corpus, tmp_path):
    theirs = make(family, "ForMaskedLM", tmp_path)
    job = task_job(ml.recipes.bert_pretrain(init=tmp_path, data=corpus.text, length=24, batch=3, devices=1))
    rows = jax.tree.map(lambda x: x[0], job.batches[0].arrays)
    logits = jax.jit(lambda model, rows: model.word_logits(model.encoder(rows.tokens, job.ctx), job.ctx))
    first = rows.tokens.segment_ids[0] == 1
    expected = theirs(torch.tensor(rows.tokens.ids[:1, first])).logits[0]
    np.testing.assert_allclose(
        np.asarray(logits(job.initial_state().model, rows))[0, first], expected, atol=1e-4
    )


@pytest.fixture(
    scope="module", params=[*LM_HEADS, *slow("Gemma2"), *rare("Mistral", "Qwen2", "Qwen3", "Gemma3")]
)
def decoder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    return folder, make(request.param, LM_HEADS.get(request.param, "ForCausalLM"), folder)


def test_the_chunked_loss_on_completions_and_its_gradient_agree(decoder, labelled, monkeypatch):
    folder, theirs = decoder
    monkeypatch.setattr(log_probs, "LOGITS_AT_ONCE", 10_000)
    settings = {"train.batch": 41, "data.length": 64, "execution.mesh": "fsdp=2,tensor=2"}
    job = task_job(tiny_config(labelled, "completions", settings, init=folder))
    model = job.initial_state().model
    batch = job.batches[0].arrays
    program = jax.jit(functools.partial(gradient, loss=job.loss, ctx=job.ctx)).lower(model, batch)
    _, rows, positions = batch.indices.shape
    assert f"{rows}x{positions}x260x" not in program.as_text()
    assert f"{rows}x{positions}x16x" in program.as_text()
    grads, metrics = program.compile()(model, batch)

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    total = 0
    count = 0
    with torch.enable_grad():
        for record in map(json.loads, (labelled / "prompts.jsonl").read_text().splitlines()):
            asked = tokenizer.encode(record["prompt"])
            generated = [*tokenizer.encode(record["completion"], add_special_tokens=False), 0]
            labels = torch.tensor([[-100] * len(asked) + generated])
            total += theirs(torch.tensor([asked + generated]), labels=labels).loss * len(generated)
            count += len(generated)
        (total / count).backward()
    assert report(jax.device_get(metrics))["loss"] == pytest.approx(total.item() / count, abs=1e-5)
    ours = to_tensors(job.config.model, grads, "lm", job.layout)
    for name, parameter in theirs.named_parameters():
        np.testing.assert_allclose(ours[name], parameter.grad, atol=1e-5, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize(("decoder", "stride"), [("GPT2", 64), ("Llama", 24)], indirect=["decoder"])
def test_perplexity_is_that_of_the_text_as_it_stands(decoder, corpus, stride):
    folder, theirs = decoder
    ids = tokenizer_of(folder)(corpus.text.read_text())["input_ids"]
    total = 0
    count = 0
    done = 0
    for start in range(0, ids.shape[1], stride):
        window = ids[:, start : start + 64]
        labels = ids[:, start : start + 64].clone()
        labels[:, : max(done - start, 1)] = -100
        scored = (labels >= 0).sum().item()
        done = start + window.shape[1]
        total = total + theirs(window, labels=labels).loss.item() * scored
        count = count + scored
        if done == ids.shape[1]:
            break
    scores = ml.evaluate(folder, corpus.text, devices=1, set={"task.stride": stride})
    assert (scores["predictions"], scores["perplexity"]) == (
        count,
        pytest.approx(np.exp(total / count), rel=1e-5),
    )


@pytest.mark.parametrize(
    ("family", "mesh"),
    [
        ("GPT2", "fsdp=2,tensor=2"),
        ("Llama", "data=2,tensor=4"),
        *slow(("Gemma3", "tensor=2")),
        *rare(*((family, "fsdp=2") for family in DECODERS[:-1])),
        *rare(("Mixtral", "data=1"), ("Qwen3Moe", "expert=2,tensor=2")),
    ],
)
def test_greedy_text_is_the_same_for_prompts_of_unequal_length(family, mesh, tmp_path):
    theirs = make(family, LM_HEADS.get(family, "ForCausalLM"), tmp_path)
    prompts = [text(n, 11) for n in range(7)] + ["x" * 58]
    tokenizer = tokenizer_of(tmp_path)
    # So that some texts end by themselves.
    common = theirs.generate(**tokenizer(prompts[1]), max_new_tokens=5, pad_token_id=0)[0, -1]
    theirs.lm_head.weight[0] = 1.01 * theirs.lm_head.weight[common]
    theirs.save_pretrained(tmp_path)
    generated = ml.generate(tmp_path, prompts, max_new_tokens=12, mesh=mesh, batch=5)
    for prompt, ours in zip(prompts, generated, strict=True):
        inputs = tokenizer(prompt)
        length = inputs["input_ids"].shape[1]
        expected = theirs.generate(**inputs, max_new_tokens=min(12, 64 - length), pad_token_id=0)[0, length:]
        assert ours["ids"] == expected.tolist()
    assert {each["ids"][-1] == 0 for each in generated} == {True, False}


@pytest.mark.parametrize("decoder", ["GPT2"], indirect=True)
def test_sampled_text_follows_the_seed_and_not_the_mesh_or_batch(decoder):
    sample = functools.partial(
        ml.generate, decoder[0], ["w1", "w1", "w2 w3"], max_new_tokens=6, top_p=0.9, top_k=40
    )
    first = sample(devices=1)
    assert sample(mesh="data=2,tensor=2", batch=2) == first
    assert first[0] != first[1]
    assert sample(devices=1, seed=1) != first


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 2.0},
        {"top_k": 3},
        {"top_p": 0.7},
        {"temperature": 0.5, "top_k": 6, "top_p": 0.95},
        {"temperature": 1.5, "min_p": 0.4},
    ],
    ids=str,
)
def test_tokens_are_drawn_with_the_chances_that_transformers_gives_them(options):
    logits = torch.tensor(np.random.default_rng(1).normal(size=(1, 12)).astype("f4"))
    expected = logits
    for name, warper in (
        ("temperature", "Temperature"),
        ("top_k", "TopK"),
        ("top_p", "TopP"),
        ("min_p", "MinP"),
    ):
        if name in options:
            expected = getattr(transformers, f"{warper}LogitsWarper")(options[name])(None, expected)
    draws = 40_000
    chances = expected.softmax(-1)[0].numpy()
    bits = mix(jax.numpy.zeros(draws, "uint32"), jax.numpy.arange(draws))
    strategy = Strategy(do_sample=True, **options)
    drawn = jax.jit(choose, static_argnums=2)(np.tile(logits, (draws, 1)), bits, strategy)
    shares = np.bincount(drawn, minlength=12) / draws
    np.testing.assert_array_equal(shares > 0, chances > 0)
    np.testing.assert_allclose(shares, chances, atol=0.01)  # Four standard errors.
