"""Tiny tokenizer folders of each class of `transformers`, with the files that models' makers publish."""

import functools
import io
import json

import sentencepiece
import tokenizers
from peers import transformers

from meshloom.tokenization import bpe

CORPUS = [
    "The cat sat on the mat, and the dog's bone is 12345 years old.",
    'the café is naïve (or is it?) "The Cat" said 中文 to the Dog',
    "a b c d e f g h i j k l m n o p q r s t u v w x y z [E1] <s> / _ | 6 7 8 9 0",
]
_WORDS = "the The cat Cat dog café cafe Café 中 文 中文 ##文 . , ' s e ##1 ##s [ ] / < > sep"
_BERT = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "[unused0]", "[unused1]", *_WORDS.split()]
_ROBERTA = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_UNNORMALIZED = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
_BYTES = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 350, **_UNNORMALIZED}
_SENTENCEPIECE = {
    "albert": ("spiece.model", {"pad_id": 0, "unk_id": 1, "bos_id": -1, "eos_id": -1}),
    "t5": ("spiece.model", {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}),
    "xlm-roberta": ("sentencepiece.bpe.model", {}),
    "llama": ("tokenizer.model", _BYTES | {"user_defined_symbols": ["<sym>"]}),
    "mistral": ("tokenizer.model", _BYTES | {"user_defined_symbols": ["<sym>"]}),
}
_GEMMA = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}


def train_sentencepiece(**options):
    model = io.BytesIO()
    options = {"vocab_size": 80, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS * 3), model_writer=model, **options
    )
    return model.getvalue()


@functools.cache
def _older_files(model_type):
    if model_type in ("bert", "distilbert"):
        return {"vocab.txt": "\n".join(_BERT).encode()}
    if model_type in _SENTENCEPIECE:
        name, options = _SENTENCEPIECE[model_type]
        if model_type == "albert":
            options = options | {
                "control_symbols": ["[CLS]", "[SEP]", "[MASK]"],
                "user_defined_symbols": ["("],
            }
        return {name: train_sentencepiece(**options)}
    if model_type.startswith("gemma"):
        options = _BYTES | _GEMMA | {"add_dummy_prefix": False, "user_defined_symbols": ["<mask>", "<sym>"]}
        return {"tokenizer.model": train_sentencepiece(**options)}
    model = json.loads(bpe.train(CORPUS, size=330).to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    if model_type in ("roberta", "bart"):
        tokens = [*_ROBERTA, *tokens[1:]]
    return {
        "vocab.json": json.dumps({token: id_ for id_, token in enumerate(tokens)}).encode(),
        "merges.txt": "".join(f"{left} {right}\n" for left, right in model["merges"]).encode(),
    }


def write_folder(folder, model_type, *, with_json=False, keys=None, **files):
    """`keys` are those of tokenizer_config.json, and `files` other JSON files by their stems."""
    folder.mkdir()
    for name, content in _older_files(model_type).items():
        (folder / name).write_bytes(content)
    config = {"model_type": model_type, "vocab_size": 1000, "transformers_version": "5.0.0"}
    (folder / "config.json").write_text(json.dumps(config))
    stated = {"tokenizer_class": "LlamaTokenizer"} if model_type in ("llama", "mistral") else {}
    if with_json:
        (folder / "tokenizer_config.json").write_text(json.dumps(stated))
        _default_backend(folder, model_type).save(str(folder / "tokenizer.json"))
        for name in _older_files(model_type):
            (folder / name).unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps(stated | (keys or {})))
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def _default_backend(folder, model_type):
    if model_type.startswith("gemma"):
        file = str(folder / "tokenizer.model")
        stated = transformers.GemmaTokenizer.convert_to_native_format(vocab_file=file)
        return transformers.GemmaTokenizer(
            stated["vocab"], stated["merges"], add_bos_token=True
        ).backend_tokenizer
    if model_type == "modernbert":
        backend = transformers.GPT2Tokenizer.from_pretrained(folder).backend_tokenizer
        backend.add_special_tokens(["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"])
        backend.add_tokens(["  "])
        ends = [(token, backend.token_to_id(token)) for token in ("[CLS]", "[SEP]")]
        template = ("[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", ends)
        backend.post_processor = tokenizers.processors.TemplateProcessing(*template)
        return backend
    return transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer


def change_json(folder, **changes):
    file = folder / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder
