"""A SentencePiece model as a tokenizer of the `tokenizers` library, which is what exports hold."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from meshloom.errors import InputError, require

_SPACE = "\u2581"
_MAX_BYTES = 256 << 20
_NEVER = -1e4  # A score with which no text is read as a control token.


def from_model(file: Path) -> tokenizers.Tokenizer:
    proto = _read(file)
    training = proto.trainer_spec
    cleaning = proto.normalizer_spec
    pieces = proto.pieces
    require(
        training.model_type in (training.UNIGRAM, training.BPE) and not training.treat_whitespace_as_suffix,
        f"{file}: only unigram and BPE models with the space before a word are read. Train one of those.",
    )
    try:
        tokenizer = tokenizers.Tokenizer(_model(proto))
        steps: list[normalizers.Normalizer] = (
            [normalizers.Precompiled(cleaning.precompiled_charsmap)] if cleaning.precompiled_charsmap else []
        )
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{file}: this SentencePiece model is damaged ({error}). Copy it again.") from None
    if cleaning.remove_extra_whitespaces:
        steps += [normalizers.Replace(tokenizers.Regex(r"\A +| +\z| +(?= )"), "")]
    tokenizer.normalizer = normalizers.Sequence(
        [*steps, *[normalizers.Prepend(" ")] * cleaning.add_dummy_prefix]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "never", split=training.split_by_whitespace)
    joining = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(
        [*joining, decoders.Strip(" ", left=int(cleaning.add_dummy_prefix))]
    )
    tokenizer.add_special_tokens([each.piece for each in pieces if each.type in (each.CONTROL, each.UNKNOWN)])
    if (end := tokenizer.token_to_id("</s>")) is not None:
        tokenizer.post_processor = processors.TemplateProcessing(
            "$A </s>", "$A </s> $B </s>", [("</s>", end)]
        )
    return tokenizer


def _read(file: Path) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    problem = f"{file}: not a whole SentencePiece model. Check that it is the right file, or copy it again."
    require(file.stat().st_size <= _MAX_BYTES, problem)
    try:
        proto = sentencepiece_model_pb2.ModelProto.FromString(file.read_bytes())  # type: ignore[attr-defined]
    except DecodeError:
        raise InputError(problem) from None
    require(proto.pieces and proto.HasField("normalizer_spec"), problem)
    return proto


def _model(proto: Any) -> models.Model:
    training = proto.trainer_spec
    pieces = proto.pieces
    if training.model_type == training.UNIGRAM:
        spelt = [(p.piece, p.score if p.type in (p.NORMAL, p.USER_DEFINED) else _NEVER) for p in pieces]
        return models.Unigram(spelt, training.unk_id, training.byte_fallback)
    # SentencePiece keeps no merges: it joins any two neighbours that spell a piece, the best scored first.
    ids = {each.piece: number for number, each in enumerate(pieces)}
    ranked = sorted((each for each in pieces if each.type == each.NORMAL), key=lambda each: -each.score)
    halves = ((each.piece[:cut], each.piece[cut:]) for each in ranked for cut in range(1, len(each.piece)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    unknown = pieces[training.unk_id].piece
    return models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=training.byte_fallback)
