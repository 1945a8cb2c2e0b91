"""Promise 13: each key of a folder's generation settings acts as in `transformers`, or is refused by name."""

import collections
import functools
import json
import shutil

import jax.numpy as jnp
import numpy as np
import peers
import pytest
import tokenizers
from labelled import text, tiny_config, write_lines
from peers import torch, transformers

import meshloom as ml
from meshloom.decode.config import DecodeConfig
from meshloom.decode.stop_strings import StopStrings
from meshloom.decode.strategy import choose_strategy
from meshloom.inference.loaded_model import LoadedModel
from meshloom.jobs.pretrained import open_pretrained
from meshloom.pretrained import generation
from meshloom.tokenization.token_bytes import token_bytes
from meshloom.tokenization.tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:transformers")

FILE = "generation_config.json"
PROMPTS = ["w", *(text(n, 3) for n in range(1, 6))]  # GPT-2's first is one token, which a forced one follows.
EXHAUSTIVE = pytest.mark.exhaustive
SYSTEM = pytest.mark.system
# These change the speed or what is returned beside the text, or only count with a second model.
WITHOUT_EFFECT = """
    _from_model_config transformers_version use_cache cache_config max_cache_len compile_config
    disable_compile continuous_batching_config prefill_chunk_size low_memory output_attentions
    output_hidden_states output_scores output_logits return_dict_in_generate use_mtp speculation_type
    num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold assistant_early_exit
    assistant_lookbehind target_lookbehind prompt_lookup_num_tokens max_matching_ngram_size
""".split()  # noqa: SIM905
REFUSED = {
    "assistant_ensemble_weight": 0.5,
    "cache_implementation": "quantized",
    "constraints": [{}],
    "diversity_penalty": 0.5,
    "dola_layers": "high",
    "epsilon_cutoff": 0.1,
    "eta_cutoff": 0.1,
    "force_words_ids": [[5]],
    "forced_decoder_ids": [[1, 5]],
    "guidance_scale": 2.0,
    "is_assistant": True,
    "max_time": 1.0,
    "num_beam_groups": 2,
    "num_return_sequences": 2,
    "penalty_alpha": 0.6,
    "token_healing": True,
    "top_h": 0.4,
    "typical_p": 0.9,
    "watermarking_config": {"bias": 2.0},
}


class Peer:
    """A tiny model, and the tokens that it likes to write, for settings that must make a difference."""

    def __init__(self, family, folder):
        self.folder = folder
        self.is_t5 = family == "T5"
        self.model = (
            peers.make_t5(folder, version="1.1") if self.is_t5 else peers.make(family, "LMHeadModel", folder)
        )
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.plain = functools.cache(lambda beams: self.theirs(folder, max_new_tokens=12, num_beams=beams))
        self.ids = json.loads((folder / FILE).read_text())

    def theirs(self, folder, **arguments):
        """A prompt at a time, as padding would count towards a length there."""
        model = type(self.model).from_pretrained(folder)
        generated = []
        for prompt in PROMPTS:
            ids = self.tokenizer(prompt, return_tensors="pt").input_ids
            mask = torch.ones_like(ids)
            output = model.generate(ids, attention_mask=mask, tokenizer=self.tokenizer, **arguments)
            generated.append(output[0, 1 if self.is_t5 else ids.shape[1] :].tolist())
        return generated

    def with_settings(self, folder, stated):
        shutil.copytree(self.folder, folder)
        (folder / FILE).write_text(json.dumps(self.ids | stated))
        return folder

    def cases(self, beams):
        """For each key, the settings that it needs beside it, and its value."""
        plain = self.plain(beams)
        counts = collections.Counter(id_ for ids in plain for id_ in set(ids) if id_ > 2)
        liked = [id_ for id_, _ in counts.most_common()]
        pairs = [ids[n : n + 2] for ids in plain for n in range(1, len(ids) - 1)]
        strings = [string for string in map(self.tokenizer.decode, pairs) if "\ufffd" not in string]
        ends = {"eos_token_id": liked[:6]}
        firsts = [ids[0] for ids in plain]
        repeats = {"sequence_bias": [[[id_], 4.0] for id_ in self.tokenizer("w1").input_ids[:2]]}
        return {
            "eos_token_id": ({}, liked[:3]),
            "max_new_tokens": ({"max_length": 30}, 5),
            "max_length": ({"max_new_tokens": None}, 18),
            "min_new_tokens": (ends | {"min_length": 40}, 3),
            "min_length": (ends, 9 if self.is_t5 else 16),
            "stop_strings": ({}, strings[::3]),
            "forced_bos_token_id": ({}, 7),
            "forced_eos_token_id": ({}, 7),
            "suppress_tokens": ({}, [*liked[:2], 9999]),
            "begin_suppress_tokens": ({"forced_bos_token_id": 7}, firsts + liked[:9]),
            "repetition_penalty": ({}, 1.8),
            "encoder_repetition_penalty": ({}, 3.0),
            "no_repeat_ngram_size": (repeats, 2),
            "encoder_no_repeat_ngram_size": (repeats, 1),
            "bad_words_ids": ({}, [liked[:1], *pairs[::4], [self.ids["eos_token_id"]]]),
            "sequence_bias": ({}, [[[9], 1.5], [pairs[0], -3.0], [[*pairs[3], 11], 9.0]]),
            "exponential_decay_length_penalty": ({}, [2, 1.6]),
            "decoder_start_token_id": ({}, 9),
            "bos_token_id": ({"decoder_start_token_id": None, "bos_token_id": 0}, 9),
            "num_beams": ({}, 5),
            "length_penalty": (ends, -1.0),
            "early_stopping": (ends | {"length_penalty": 2.0}, True),
            "never": (ends | {"length_penalty": 2.0}, "never"),
            "renormalize_logits": ({"suppress_tokens": liked[:9]}, True),
        }


@pytest.fixture(scope="module")
def peer_of(tmp_path_factory):
    return functools.cache(lambda family: Peer(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def peer(request, peer_of):
    return peer_of(request.param)


def on(*families):
    return pytest.mark.parametrize("peer", families, indirect=True)


def ours(model, **options):
    return [each["ids"] for each in ml.generate(model, PROMPTS, **({"mesh": "data=1"} | options))]


def strategy_of(folder, **settings):
    model = open_pretrained(str(folder))
    config = DecodeConfig(**settings)
    return choose_strategy(config, model.generation, model.model, source="m", stop_ids=(0,), target_length=9)


def test_every_key_of_transformers_is_honoured_or_refused_or_has_no_effect():
    ours = [*generation.HONOURED, *REFUSED, *WITHOUT_EFFECT]
    assert sorted(ours) == sorted([*vars(transformers.GenerationConfig()), "forced_decoder_ids"])


ANY_MODEL = """
    eos_token_id max_new_tokens max_length min_new_tokens min_length stop_strings forced_bos_token_id
    forced_eos_token_id suppress_tokens begin_suppress_tokens repetition_penalty encoder_repetition_penalty
    no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids sequence_bias
    exponential_decay_length_penalty
""".split()  # noqa: SIM905
OF_BEAMS = ["num_beams", "length_penalty", "early_stopping", "never", "renormalize_logits"]
EACH_KEY = [
    *((family, beams, key) for family in ("GPT2", "T5") for beams in (1, 3) for key in ANY_MODEL),
    *((family, 3, key) for family in ("GPT2", "T5") for key in OF_BEAMS),
    ("T5", 1, "decoder_start_token_id"),
    ("T5", 3, "bos_token_id"),
]


@EXHAUSTIVE
@pytest.mark.parametrize(("peer", "beams", "name"), EACH_KEY, indirect=["peer"])
def test_each_key_changes_the_text_as_it_does_in_transformers(peer, beams, name, tmp_path):
    plain = {"max_new_tokens": 12, "num_beams": beams}
    beside, value = peer.cases(beams)[name]
    key = "early_stopping" if name == "never" else name
    folder = peer.with_settings(tmp_path / "with", plain | beside | {key: value})
    expected = peer.theirs(folder)
    assert expected != peer.theirs(peer.with_settings(tmp_path / "without", plain | beside)), "no effect"
    assert ours(folder) == expected


@pytest.mark.parametrize(
    ("peer", "beams", "mesh"),
    [
        ("GPT2", 1, "data=1"),
        pytest.param("GPT2", 3, "fsdp=2,tensor=2", marks=SYSTEM),
        pytest.param("T5", 3, "data=2,tensor=2", marks=SYSTEM),
        pytest.param("T5", 1, "tensor=2", marks=EXHAUSTIVE),
        pytest.param("T5", 3, "tensor=2,sequence=2", marks=EXHAUSTIVE),
        pytest.param("GPT2", 3, "stage=2,data=2", marks=EXHAUSTIVE),
    ],
    indirect=["peer"],
)
def test_all_keys_together_give_the_text_of_transformers_on_any_mesh(peer, beams, mesh, tmp_path):
    cases = peer.cases(1)
    keys = {*cases} - {"never", "max_new_tokens", "min_new_tokens", "num_beams", "bos_token_id"}
    stated = {key: cases[key][1] for key in keys} | {"num_beams": beams, "max_length": 26}
    stated |= {"encoder_no_repeat_ngram_size": 2, "length_penalty": 2.0, "remove_invalid_values": True}
    stated |= {"exponential_decay_length_penalty": [8, 1.05]}
    folder = peer.with_settings(tmp_path / "model", stated)
    expected = peer.theirs(folder)
    assert len(set(map(len, expected))) > 1
    assert ours(folder, mesh=mesh) == expected


@SYSTEM
@on("GPT2")
def test_flags_override_the_older_keys_of_config_json(peer, tmp_path, cli):
    folder = shutil.copytree(peer.folder, tmp_path / "model")
    (folder / FILE).unlink()
    stated = {"max_length": 20, "min_length": 20, "no_repeat_ngram_size": 1, "repetition_penalty": 2.0}
    stated |= {"num_beams": 2, "suppress_tokens": [peer.theirs(folder, max_new_tokens=1)[0][0]]}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | stated))
    arguments = {"max_new_tokens": 9, "num_beams": 1, "no_repeat_ngram_size": 0, "forced_eos_token_id": [7]}
    expected = peer.theirs(folder, **arguments, stop_strings=["none", "e"])
    flags = "--max-new-tokens 9 --beams 1 --no-repeat-ngram-size 0 --set decode.forced_eos_token_id=[7]"
    flags += " --stop-strings none --stop-strings e --devices 1 --json"
    _, out, err = cli("generate", folder, *PROMPTS, *flags.split())
    assert f"Loading the weights of {folder}." in err
    assert [each["ids"] for each in json.loads(out)] == expected


@on("GPT2")
def test_a_folder_only_suggests_how_to_sample(peer, tmp_path):
    stated = {"do_sample": True, "temperature": 0.6, "top_k": 0, "top_p": 0.9, "min_p": 0.1, "num_beams": 2}
    folder = peer.with_settings(tmp_path / "model", stated)
    assert (strategy_of(folder).do_sample, strategy_of(folder).num_beams) == (False, 2)
    asked = vars(strategy_of(folder, sample=True))
    assert {key: asked[key] for key in stated} == stated | {"top_k": None, "num_beams": 1}
    changed = strategy_of(folder, top_p=0.5)
    assert (changed.do_sample, changed.temperature, changed.top_p) == (True, 0.6, 0.5)
    greedy = strategy_of(folder, temperature=0)
    assert (greedy.do_sample, greedy.num_beams) == (False, 1)


@on("GPT2")
def test_a_key_that_is_not_supported_is_refused_by_name_where_it_would_act(peer, tmp_path):
    for key, value in REFUSED.items():
        folder = peer.with_settings(tmp_path / key, {key: value})
        mode = {"sample": key in generation.REFUSED_IN_SAMPLING}
        mode |= {"beams": 2} if key in generation.REFUSED_IN_BEAM_SEARCH else {}
        with pytest.raises(ml.InputError, match=rf"{key} is .* not supported.*decode\.from_model=false"):
            strategy_of(folder, **mode)
        assert strategy_of(folder, **mode, from_model=False) == strategy_of(peer.folder, **mode)
    assert strategy_of(tmp_path / "typical_p") == strategy_of(peer.folder)
    defaults = transformers.GenerationConfig._get_default_generation_params()
    for mode in ({}, {"sample": True}, {"beams": 2}):
        assert (
            strategy_of(peer.with_settings(tmp_path / str(len(str(mode))), defaults), **mode).max_length == 20
        )


@on("GPT2")
@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"num_beams": "many"}, "num_beams is 'many'. It must be a whole number"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0.0. It must be above 0"),
        ({"early_stopping": 3}, "It must be true or false or never"),
        ({"stop_strings": ""}, "texts that are not empty"),
        ({"sequence_bias": [[5]]}, "a list of pairs"),
        ({"forced_bos_token_id": 999}, "forced_bos_token_id has the id 999, but .* has only 259 tokens"),
        (
            {"max_length": 3},
            "max_length of 3, which leaves nothing to generate after prompt 2.*--max-new-tokens",
        ),
    ],
    ids=str,
)
def test_a_wrong_value_is_named_before_the_weights_are_loaded(peer, stated, message, tmp_path, monkeypatch):
    monkeypatch.delattr(LoadedModel, "_model")
    with pytest.raises(ml.InputError, match=message):
        ours(peer.with_settings(tmp_path / "model", stated))


def byte_fallback_tokenizer():
    tokens = ["<unk>", "▁", "▁a", "ab", "é", *"abcdef", *(f"<0x{byte:02X}>" for byte in "é…".encode())]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    decoders = tokenizers.decoders
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    return Tokenizer(backend, name="")


@pytest.mark.parametrize(
    "tokenizer", [peers.tokenizer_for("GPT2"), byte_fallback_tokenizer()], ids=["bytes", "fallback"]
)
def test_a_stop_string_is_found_however_it_falls_across_tokens(tokenizer):
    strings = ["aab", "b a", "é", "a w", "1 ", "…"]
    spellings = token_bytes(tokenizer)
    letters = set("".join(strings).encode())
    usable = [id_ for id_, spelling in sorted(spellings.items()) if set(spelling) <= letters]
    ids = np.random.default_rng(0).choice(usable, size=(3000, 5))
    automaton = StopStrings(strings, spellings)
    _, found = automaton.advance(automaton.after(jnp.array(ids[:, :-1])), jnp.array(ids[:, -1]))
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend)
    expected = transformers.StopStringCriteria(theirs, strings)(torch.tensor(ids), None)
    assert 20 < expected.sum() < 2000
    np.testing.assert_array_equal(found, expected)


@on("T5")
def test_a_models_own_settings_come_before_a_recipes_and_after_the_users(peer, labelled, tmp_path):
    def beams(stated, **options):
        folder = peer.with_settings(tmp_path / str(len(list(tmp_path.iterdir()))), stated)
        config = ml.recipes.translate(init=folder, data=labelled / "pairs.tsv", **options)
        return strategy_of(folder, **vars(config.decode)).num_beams

    assert (beams({}), beams({"num_beams": 2}), beams({"num_beams": 2}, set={"decode.beams": 3})) == (4, 2, 3)


@SYSTEM
@on("T5")
def test_a_run_evaluates_as_its_model_generates_and_its_export_says_how(peer, labelled, tmp_path):
    stated = {"forced_bos_token_id": peer.tokenizer.convert_tokens_to_ids("Z"), "max_length": 7}
    folder = peer.with_settings(tmp_path / "model", stated | {"repetition_penalty": 3.0})
    data = write_lines(tmp_path / "data.jsonl", [{"prompt": each, "completion": "w1"} for each in PROMPTS])
    settings = {"train.steps": 2, "decode.beams": "auto", "decode.repetition_penalty": 1.5}
    settings |= {"eval.data": data, "execution.devices": 1}
    config = tiny_config(labelled, "seq2seq", settings, init=folder, out=tmp_path / "run")
    seen = []
    ml.run(config, metrics={"seen": lambda predicted, _: seen.append(predicted) or 0})
    shutil.rmtree(folder)
    export = tmp_path / "run/export"
    assert json.loads((export / FILE).read_text()).items() >= (stated | {"repetition_penalty": 1.5}).items()
    expected = peer.theirs(export)
    assert seen[-1] == peer.tokenizer.batch_decode(expected, skip_special_tokens=True)
    assert ours(tmp_path / "run") == expected

    (export / FILE).write_text(json.dumps(peer.ids | {"repetition_penalty": 1.2}))
    assert strategy_of(export, **vars(LoadedModel(export, {}).config.decode)).repetition_penalty == 1.2


def test_bart_reads_and_writes_up_to_its_last_position_and_says_so(tmp_path, caplog):
    peers.make("Bart", "ForConditionalGeneration", tmp_path, max_position_embeddings=24)
    (generated,) = ml.generate(tmp_path, "w1", min_new_tokens=40, max_new_tokens=40, devices=1)
    assert len(generated["ids"]) == 24
    assert "The model's 24 positions may end 1 of the texts early" in caplog.text
    with pytest.raises(ml.InputError, match="Prompt 1: this has 32 tokens, and the model has 24 positions"):
        ml.generate(tmp_path, "x" * 30)
    peers.make("Bart", "ForConditionalGeneration", tmp_path, max_position_embeddings=1024)
    assert LoadedModel(tmp_path, {}).config.data.length == 1024
