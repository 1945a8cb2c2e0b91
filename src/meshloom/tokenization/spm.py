"""A SentencePiece model as a tokenizer of the `tokenizers` library, which is what exports hold."""

import re
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from meshloom.errors import InputError, require

SPACE = "\u2581"
_MAX_BYTES = 256 << 20
_UNMATCHABLE_SCORE = -1e4  # So low that no text is read as a control token.


def from_model(
    file: Path, *, as_in_fairseq: bool = False, add_symbols: bool = False, prefix_once: bool = False
) -> tokenizers.Tokenizer:
    """It gives SentencePiece's own ids. The options are for what `transformers` makes of such a file.

    `as_in_fairseq` numbers the pieces as XLM-RoBERTa does. `add_symbols` makes added tokens of the
    user-defined symbols. With `prefix_once`, the space that starts a text does not also follow those.
    """
    proto = _read(file)
    if as_in_fairseq:
        _renumber(proto)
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
    if normalizer_spec.add_dummy_prefix and not prefix_once:
        steps.append(normalizers.Prepend(" "))
    tokenizer.normalizer = normalizers.Sequence(steps)
    scheme = "first" if normalizer_spec.add_dummy_prefix and prefix_once else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme, split=trainer_spec.split_by_whitespace)
    symbols = [each.piece for each in pieces if each.type == each.USER_DEFINED]
    if symbols and trainer_spec.model_type == trainer_spec.BPE:  # A unigram model finds them by their scores.
        if add_symbols:
            tokenizer.add_tokens([tokenizers.AddedToken(symbol, normalized=False) for symbol in symbols])
        else:
            _isolate(tokenizer, symbols, prepend_scheme=scheme)
    strip_prefix = decoders.Strip(" ", left=int(normalizer_spec.add_dummy_prefix))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), strip_prefix]
    )
    tokenizer.add_special_tokens([each.piece for each in pieces if each.type in (each.CONTROL, each.UNKNOWN)])
    eos_id = tokenizer.token_to_id("</s>")
    if eos_id is not None:
        specials = [("</s>", eos_id)]
        tokenizer.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", specials)
    return tokenizer


def _isolate(tokenizer: tokenizers.Tokenizer, symbols: list[str], *, prepend_scheme: str) -> None:
    """Makes each a word, which is looked up whole. An added token would put a space after itself."""
    pattern = "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))
    spaces = pre_tokenizers.Metaspace(SPACE, prepend_scheme, split=False)
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([spaces, split])
    tokenizer.model.ignore_merges = True


def _renumber(proto: Any) -> None:
    """In place of SentencePiece's <unk>, <s> and </s> come fairseq's four, and <mask> goes last."""
    piece = type(proto.pieces[0])
    first = [piece(piece=token, type=piece.CONTROL) for token in ("<s>", "<pad>", "</s>")]
    unknown = piece(piece="<unk>", type=piece.UNKNOWN)
    pieces = [*first, unknown, *proto.pieces[3:], piece(piece="<mask>", type=piece.CONTROL)]
    del proto.pieces[:]
    proto.pieces.extend(pieces)
    proto.trainer_spec.unk_id = len(first)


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
