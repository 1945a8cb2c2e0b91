"""The tokenizer classes of `transformers`, and which of their steps a folder's tokenizer gets.

`transformers` 5 takes only the vocabulary from a tokenizer.json of these classes, and builds the rest anew.
So do we, except where that would lose a step which the model's maker put in, such as SmolLM2's `Digits`.
"""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import tokenizers
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors

from meshloom.errors import require
from meshloom.tokenization import bpe
from meshloom.tokenization.folder import class_steps
from meshloom.tokenization.folder.class_steps import Steps, flattened, step_types
from meshloom.tokenization.folder.config import FolderConfig

log = logging.getLogger(__name__)

_TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SENTENCEPIECE_STEPS = ("Precompiled", "Replace", "Strip", "Prepend", "WhitespaceSplit", "Metaspace")


@dataclass(frozen=True, kw_only=True)
class TokenizerClass:
    name: str
    model: type[models.Model]
    file: str
    """Which holds its vocabulary, where there is no tokenizer.json."""
    roles: Mapping[str, str | None] = field(default_factory=dict)
    """Its default tokens. None is for a role that it leaves empty, whatever config.json says."""
    steps: Callable[[tokenizers.Tokenizer, FolderConfig], Steps]
    usual_steps: tuple[str, ...]
    """The types of step that its tokenizer.json has in some version of `transformers`."""
    template: Callable[[Mapping[str, tuple[str, int]]], processors.PostProcessor] | None = None
    """From each role's token and id. Without one, tokenizer.json or else `add_bos_token` says."""
    padding_side: str = "right"


def find_class(config: FolderConfig, *, is_ours: bool) -> TokenizerClass | None:
    """The one that `AutoTokenizer` picks. None is for the class that takes a tokenizer.json as it is."""
    model_type = str(config.model.get("model_type"))
    name = _stated_class(config)
    if name is None or (model_type in _TYPES_THAT_DECIDE and not is_ours):
        name = _BY_MODEL_TYPE.get(model_type)
    return _CLASSES.get(name or "")


def check_class(config: FolderConfig, *, has_json: bool) -> None:
    """A class that is not here has rules of its own, and only a tokenizer.json can stand in for those."""
    name = _stated_class(config)
    if name in (None, *_GENERIC, *_CLASSES) or config.model.get("model_type") in _TYPES_THAT_DECIDE:
        return
    require(
        not config.keys.get("auto_map"),
        f"{config.folder}: auto_map in tokenizer_config.json names code for {name}, and no such code is run. "
        "If tokenizer.json gives the same ids, remove auto_map and tokenizer_class.",
    )
    require(
        has_json,
        f"{config.folder}: its tokenizer_class, {name}, is not supported without a tokenizer.json. "
        "Save it again with `transformers`, which writes one if the class allows that.",
    )
    log.warning(
        "%s: its tokenizer_class, %s, is not known, so tokenizer.json is taken as it is.", config.folder, name
    )


def fits(kind: TokenizerClass, backend: tokenizers.Tokenizer) -> bool:
    """Folders often name the class of the model's family for a vocabulary of another kind."""
    is_byte_level = "ByteLevel" in step_types(backend.pre_tokenizer)
    return isinstance(backend.model, kind.model) and is_byte_level == ("ByteLevel" in kind.usual_steps)


def set_steps(backend: tokenizers.Tokenizer, kind: TokenizerClass, config: FolderConfig) -> None:
    steps = kind.steps(backend, config)
    if step_types(backend.normalizer) <= set(kind.usual_steps):
        backend.normalizer = steps.normalizer
    else:
        _require_same_case(backend.normalizer, steps.normalizer, config)
    if step_types(backend.pre_tokenizer) <= set(kind.usual_steps):
        backend.pre_tokenizer = steps.pre_tokenizer
        backend.decoder = steps.decoder
    else:
        _require_same_prefix(backend.pre_tokenizer, steps.pre_tokenizer, config)
    if isinstance(backend.model, models.BPE):
        backend.model.dropout = None


def has_steps_of(kind: TokenizerClass, backend: tokenizers.Tokenizer, keys: Mapping[str, Any]) -> bool:
    """Whether that class, given these keys, would build the same tokenizer from the vocabulary alone."""
    if not isinstance(backend.model, kind.model):
        return False
    steps = kind.steps(backend, FolderConfig(keys=keys))
    pairs = ((steps.normalizer, backend.normalizer), (steps.pre_tokenizer, backend.pre_tokenizer))
    return all(_without_offsets(built) == _without_offsets(own) for built, own in pairs)


def bert_keys(
    backend: tokenizers.Tokenizer, tokenizer_json: Mapping[str, Any], roles: Mapping[str, tuple[str, int]]
) -> dict[str, Any]:
    """Those from which `BertTokenizer` builds this very tokenizer, if there are any."""
    normalizer = tokenizer_json["normalizer"] or {}
    model = tokenizer_json["model"]
    if normalizer.get("type") != "BertNormalizer" or not BERT.roles.keys() <= roles.keys():
        return {}
    keys = {
        "tokenizer_class": BERT.name,
        "do_lower_case": normalizer["lowercase"],
        "strip_accents": normalizer["strip_accents"],
        "tokenize_chinese_chars": normalizer["handle_chinese_chars"],
    }
    is_same = (
        has_steps_of(BERT, backend, keys)
        and (model["continuing_subword_prefix"], model["max_input_chars_per_word"]) == ("##", 100)
        and json.loads(class_steps.bert_template(roles).__getstate__()) == tokenizer_json["post_processor"]
    )
    return keys if is_same else {}


def adds_prefix_space(backend: tokenizers.Tokenizer) -> bool:
    return any(step.get("add_prefix_space") for step in flattened(backend.pre_tokenizer))


def warn_if_overruled(backend: tokenizers.Tokenizer, *, model_type: str) -> None:
    """For an export whose tokenizer `AutoTokenizer` will build anew, whatever its files say."""
    keys = {"add_prefix_space": adds_prefix_space(backend)}
    if model_type == "qwen2" and not has_steps_of(QWEN2, backend, keys):
        log.warning(
            "In `transformers` 5, AutoTokenizer splits words by Qwen's rules for any qwen2, and this "
            "tokenizer has others. Load it there with PreTrainedTokenizerFast.from_pretrained."
        )


def ends_template(config: FolderConfig, roles: Mapping[str, tuple[str, int]]) -> processors.PostProcessor:
    """Of `add_bos_token` and `add_eos_token`, which count only where there is no tokenizer.json."""
    added = {
        role: roles[role] for role in roles.keys() & {"bos", "eos"} if config.flag(f"add_{role}_token", False)
    }

    def around(text: str, type_id: int) -> list[str]:
        before = [added["bos"][0]] if "bos" in added else []
        after = [added["eos"][0]] if "eos" in added else []
        return [f"{part}:{type_id}" for part in (*before, text, *after)]

    first = around("$A", 0)
    return processors.TemplateProcessing(first, first + around("$B", 1), list(added.values()))


def fix_mistral_regex(backend: tokenizers.Tokenizer, config: FolderConfig) -> None:
    """Mistral's tokenizer.json files with the Tekken vocabulary came out with a wrong pattern for words."""
    is_from_version_5 = not str(config.model.get("transformers_version", "4.")).startswith("4.")
    applies = config.model.get("model_type") == "mistral" and not is_from_version_5
    if config.flag("fix_mistral_regex", False) and applies and backend.get_vocab_size() > 100_000:
        require(
            step_types(backend.pre_tokenizer) == {"Split", "ByteLevel"},
            f"{config.folder}: fix_mistral_regex in tokenizer_config.json is for a tokenizer.json that "
            "splits by a pattern, and this one does not. Remove the key.",
        )
        backend.pre_tokenizer[0] = pre_tokenizers.Split(Regex(_TEKKEN_WORDS), "isolated")


def _stated_class(config: FolderConfig) -> str | None:
    name = config.keys.get("tokenizer_class") or config.model.get("tokenizer_class")
    return str(name).removesuffix("Fast") if name else None


def _without_offsets(step: Any) -> list[dict[str, Any]]:
    return [each | {"trim_offsets": None} for each in flattened(step)]


def _require_same_case(
    own: normalizers.Normalizer, stated: normalizers.Normalizer | None, config: FolderConfig
) -> None:
    samples = {
        "do_lower_case": "A",
        "strip_accents": "é",
        "keep_accents": "é",
        "tokenize_chinese_chars": "中",
    }
    for key, sample in samples.items():
        if stated is not None and config.keys.get(key) is not None:
            _require_agreement(own.normalize_str(sample) == stated.normalize_str(sample), key, config)


def _require_same_prefix(
    own: pre_tokenizers.PreTokenizer, stated: pre_tokenizers.PreTokenizer, config: FolderConfig
) -> None:
    if config.keys.get("add_prefix_space") is not None:
        agrees = own.pre_tokenize_str("a") == stated.pre_tokenize_str("a")
        _require_agreement(agrees, "add_prefix_space", config)


def _require_agreement(agrees: bool, key: str, config: FolderConfig) -> None:
    require(
        agrees,
        f"{config.folder}: {key} in tokenizer_config.json contradicts the steps in tokenizer.json. "
        "Remove the key, or change that file.",
    )


_ROBERTA_ROLES = {"bos": "<s>", "eos": "</s>", "cls": "<s>", "sep": "</s>"} | {
    role: f"<{role}>" for role in ("unk", "pad", "mask")
}
BERT = TokenizerClass(
    name="BertTokenizer",
    model=models.WordPiece,
    file="vocab.txt",
    roles={role: f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")},
    steps=class_steps.bert_steps,
    usual_steps=("BertNormalizer", "BertPreTokenizer"),
    template=class_steps.bert_template,
)
ALBERT = TokenizerClass(
    name="AlbertTokenizer",
    model=models.Unigram,
    file="spiece.model",
    roles={**BERT.roles, "bos": "[CLS]", "eos": "[SEP]", "pad": "<pad>", "unk": "<unk>"},
    steps=class_steps.albert_steps,
    usual_steps=(*_SENTENCEPIECE_STEPS, "NFKD", "StripAccents", "Lowercase"),
    template=class_steps.bert_template,
)
ROBERTA = TokenizerClass(
    name="RobertaTokenizer",
    model=models.BPE,
    file="vocab.json",
    roles=_ROBERTA_ROLES,
    steps=class_steps.byte_level_steps,
    usual_steps=("ByteLevel",),
    template=class_steps.roberta_template,
)
XLM_ROBERTA = TokenizerClass(
    name="XLMRobertaTokenizer",
    model=models.Unigram,
    file="sentencepiece.bpe.model",
    roles=_ROBERTA_ROLES,
    steps=class_steps.xlm_roberta_steps,
    usual_steps=_SENTENCEPIECE_STEPS,
    template=class_steps.xlm_roberta_template,
)
T5 = TokenizerClass(
    name="T5Tokenizer",
    model=models.Unigram,
    file="spiece.model",
    roles={"eos": "</s>", "unk": "<unk>", "pad": "<pad>"},
    steps=class_steps.t5_steps,
    usual_steps=_SENTENCEPIECE_STEPS,
    template=class_steps.t5_template,
)
GPT2 = TokenizerClass(
    name="GPT2Tokenizer",
    model=models.BPE,
    file="vocab.json",
    roles={"bos": bpe.END, "eos": bpe.END, "unk": bpe.END},
    steps=class_steps.byte_level_steps,
    usual_steps=("ByteLevel",),
)
QWEN2 = TokenizerClass(
    name="Qwen2Tokenizer",
    model=models.BPE,
    file="vocab.json",
    roles={"bos": None, "eos": bpe.END, "unk": bpe.END, "pad": bpe.END},
    steps=class_steps.qwen2_steps,
    usual_steps=("NFC", "Split", "ByteLevel"),
)
LLAMA = TokenizerClass(
    name="LlamaTokenizer",
    model=models.BPE,
    file="tokenizer.model",
    roles={"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
    steps=class_steps.llama_steps,
    usual_steps=(*_SENTENCEPIECE_STEPS, "Split"),
    padding_side="left",
)
GEMMA = TokenizerClass(
    name="GemmaTokenizer",
    model=models.BPE,
    file="tokenizer.model",
    roles={role: f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    steps=class_steps.gemma_steps,
    usual_steps=("Replace", "Split", "Metaspace"),
    padding_side="left",
)

_GENERIC = ("PreTrainedTokenizer", "TokenizersBackend")
_CLASSES = {
    **{kind.name: kind for kind in (BERT, ALBERT, ROBERTA, XLM_ROBERTA, T5, GPT2, QWEN2, LLAMA, GEMMA)},
    **{f"{name}Tokenizer": BERT for name in ("DistilBert", "Electra", "MobileBert", "SqueezeBert")},
    **{f"{name}Tokenizer": ROBERTA for name in ("Bart", "LED", "Longformer")},
}
_BY_MODEL_TYPE = {
    "albert": ALBERT.name,
    "bart": ROBERTA.name,
    "bert": BERT.name,
    "distilbert": BERT.name,
    "gemma2": GEMMA.name,
    "gemma3": GEMMA.name,
    "gemma3_text": GEMMA.name,
    "gpt2": GPT2.name,
    "qwen2": QWEN2.name,
    "qwen3": QWEN2.name,
    "roberta": ROBERTA.name,
    "t5": T5.name,
    "xlm-roberta": XLM_ROBERTA.name,
}
_TYPES_THAT_DECIDE = ("mistral", "modernbert", "qwen2")  # For these, `AutoTokenizer` ignores tokenizer_class.
