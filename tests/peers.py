"""Tiny models that `transformers` has made and saved, for comparisons with it."""

import json

import pytest
from helpers import VOCAB
from tokenizers import processors

from meshloom.tokenization import bpe, wordpiece
from meshloom.tokenization.folder import classes
from meshloom.tokenization.folder.config import FolderConfig
from meshloom.tokenization.special_tokens import SpecialTokens
from meshloom.tokenization.tokenizer import Tokenizer

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

_BERT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
_ROBERTA = _BERT | {"max_position_embeddings": 66, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
_T5 = {"d_model": 16, "d_kv": 6, "d_ff": 24, "num_heads": 2, "num_layers": 2, "num_decoder_layers": 1}
_T5 |= {"relative_attention_num_buckets": 8, "decoder_start_token_id": 0}
_LLAMA = _BERT | {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
_LLAMA |= {"bos_token_id": 1, "eos_token_id": 0}
_OF_ROBERTA = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
SHAPES = {
    "Bert": _BERT | {"max_position_embeddings": 64},
    "Roberta": _ROBERTA,
    "XLMRoberta": _ROBERTA,
    "DistilBert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24, "max_position_embeddings": 64},
    "GPT2": {
        "n_embd": 16,
        "n_layer": 2,
        "n_head": 2,
        "n_positions": 64,
        "bos_token_id": 0,
        "eos_token_id": 0,
    },
    "Llama": _LLAMA,
}
_WINDOW = _LLAMA | {"sliding_window": 5, "pad_token_id": None}
_BART = {"d_model": 16, "max_position_embeddings": 64, "encoder_layers": 2, "decoder_layers": 1}
_BART |= {
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
}
# The tests that take each of SHAPES have no time for these.
MORE_SHAPES = {
    "Albert": SHAPES["Bert"] | {"embedding_size": 8},
    "ModernBert": SHAPES["Bert"] | {"local_attention": 6, "classifier_pooling": "mean", "pad_token_id": 0},
    "Mistral": _WINDOW,
    "Qwen2": _WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "Qwen3": _LLAMA | {"head_dim": 8},
    "Mixtral": _WINDOW | {"num_local_experts": 4},
    "Qwen3Moe": _LLAMA
    | {"head_dim": 8, "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12},
    "Gemma2": _WINDOW | {"head_dim": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "Gemma3": _WINDOW | {"head_dim": 8, "sliding_window_pattern": 2},
    "Bart": _BART,
}
DECODERS = ["Mistral", "Qwen2", "Qwen3", "Gemma2", "Gemma3"]
SPARSE = ["Mixtral", "Qwen3Moe"]
LM_HEADS = {"GPT2": "LMHeadModel", "Llama": "ForCausalLM"}


def tokenizer_for(family):
    if family in DECODERS + SPARSE:
        tokenizer = tokenizer_for("Llama")
        if family == "Qwen2":  # `AutoTokenizer` gives it Qwen's steps, whatever its files say.
            classes.set_steps(tokenizer.backend, classes.QWEN2, FolderConfig())
        return tokenizer
    if "Bert" in family or family == "Albert":
        return Tokenizer(wordpiece.from_vocabulary(VOCAB, lowercase=True), name=family)
    if family == "T5":
        return Tokenizer(bpe.train_for_pairs(["w1 w1 w2"], size=263, lowercase=False), name=family)
    ids = bpe.train(["w"], size=257).get_vocab()
    specials = {"GPT2": [bpe.END], "Llama": ["<|end_of_text|>", "<|begin_of_text|>"]}.get(family, _OF_ROBERTA)
    tokens = [*specials, *sorted(set(ids) - {bpe.END}), "Ġw", "w1"]
    backend = bpe.from_vocabulary({t: n for n, t in enumerate(tokens)}, [("Ġ", "w"), ("w", "1")])
    if family != "Llama":
        return Tokenizer(backend, name=family)
    # As in Llama 3, no spelling tells these tokens' roles, and each text starts with one.
    eos, bos = specials
    backend.add_special_tokens(specials)
    backend.post_processor = processors.TemplateProcessing(f"{bos} $A", f"{bos} $A {bos} $B", [(bos, 1)])
    return Tokenizer(backend, name=family, stated=SpecialTokens({"bos": bos, "eos": eos}))


def make(family, head, folder, *, labels=None, **changes):
    """Every weight is drawn, as fresh biases and norms are all alike and would hide a mix-up."""
    tokenizer = tokenizer_for(family)
    named = {"id2label": dict(enumerate(labels))} if labels else {}
    stated = (SHAPES | MORE_SHAPES)[family] | named | changes
    model_class = getattr(transformers, f"{family}Text{head}", None) or getattr(transformers, family + head)
    config = model_class.config_class(vocab_size=tokenizer.size, **stated)
    if family == "Gemma2":
        config._attn_implementation = "eager"  # No other has the soft cap.
    torch.manual_seed(0)
    model = model_class(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save(folder, types=family in ("Bert", "Albert"))
    return model


def make_t5(folder, *, version):
    """Version 1.1 is gated and untied."""
    options = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False} if version == "1.1" else {}
    tokenizer = tokenizer_for("T5")
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=tokenizer.size, **_T5, **options)
    model = transformers.T5ForConditionalGeneration(config).eval()
    if options:
        model.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn_like(model.shared.weight))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
        model.lm_head.weight[1] *= 2.5  # So that texts end at different lengths.
    model.save_pretrained(folder)
    tokenizer.save(folder, types=False)
    return model


_AUTO_CLASSES = {
    "masked-lm": "AutoModelForMaskedLM",
    "classify": "AutoModelForSequenceClassification",
    "lm": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
}


def make_from_json(stated, head, folder, *, noise=0.3):
    """The folder keeps config.json as it is given, with no defaults filled in, and has no tokenizer."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(stated))
    config = transformers.AutoConfig.from_pretrained(folder)
    torch.manual_seed(0)
    # Only the eager attention has a soft cap.
    auto = getattr(transformers, _AUTO_CLASSES[head])
    model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += noise * torch.randn_like(parameter)
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(stated | {"architectures": [type(model).__name__]}))
    return model


def their_logits(model, ids):
    """An encoder-decoder that generates has the ids on both sides."""
    ids = torch.tensor([ids])
    labels = {"labels": ids} if model.config.is_encoder_decoder and model.can_generate() else {}
    with torch.no_grad():
        return model(ids, **labels).logits[0].numpy()


def load(class_name, folder, **options):
    model, loading = getattr(transformers, class_name).from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(loading.values()), loading
    return model.eval()
