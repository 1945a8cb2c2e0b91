"""A SentencePiece model as a tokenizer of the `tokenizers` library, which is what exports hold."""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from meshloom.errors import InputError, require

_SPACE = "\u2581"
_MAX_BYTES = 256 << 20
_UNMATCHABLE_SCORE = -1e4  # So low that no text is read as a control token.


def from_model(file: Path) -> tokenizers.Tokenizer:
    proto = _read(file)
    trainer_spec = proto.trainer_spec
    normalizer_spec = proto.normalizer_spec
    pieces = proto.pieces
    require(
        trainer_spec.model_type in (trainer_spec.UNIGRAM, trainer_spec.BPE)
        and not trainer_spec.treat_whitespace_as_suffix,
        f"{file}: only unigram and BPE models with the space before a word are read. Train one of those.",
    )
    try:
        tokenizer = tokenizers.Tokenizer(_model(proto))
        steps: list[normalizers.Normalizer] = []
        if normalizer_spec.precompiled_charsmap:
            steps.append(normalizers.Precompiled(normalizer_spec.precompiled_charsmap))
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{file}: this SentencePiece model is damaged ({error}). Copy it again.") from None
    if normalizer_spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(tokenizers.Regex(r"\A +| +\z| +(?= )"), ""))
    if normalizer_spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
        _SPACE, "never", split=trainer_spec.split_by_whitespace
    )
    strip_prefix = decoders.Strip(" ", left=int(normalizer_spec.add_dummy_prefix))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), strip_prefix]
    )
    tokenizer.add_special_tokens([each.piece for each in pieces if each.type in (each.CONTROL, each.UNKNOWN)])
    eos_id = tokenizer.token_to_id("</s>")
    if eos_id is not None:
        specials = [("</s>", eos_id)]
        tokenizer.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", specials)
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
    trainer_spec = proto.trainer_spec
    pieces = proto.pieces
    if trainer_spec.model_type == trainer_spec.UNIGRAM:
        vocab = [
            (p.piece, p.score if p.type in (p.NORMAL, p.USER_DEFINED) else _UNMATCHABLE_SCORE) for p in pieces
        ]
        return models.Unigram(vocab, trainer_spec.unk_id, trainer_spec.byte_fallback)
    # SentencePiece keeps no merges: it joins any two neighbours that spell a piece, the best scored first.
    ids = {each.piece: number for number, each in enumerate(pieces)}
    ranked = sorted((each for each in pieces if each.type == each.NORMAL), key=lambda each: -each.score)
    halves = ((each.piece[:cut], each.piece[cut:]) for each in ranked for cut in range(1, len(each.piece)))
    merges = [(left, right) for left, right in halves if left in ids and right in ids]
    unknown = pieces[trainer_spec.unk_id].piece
    return models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer_spec.byte_fallback)
