"""The loss of an encoder-decoder, and the two kinds of example that it is trained on."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import jax.numpy as jnp

from meshloom.data import bpe
from meshloom.data.batches import Arrays
from meshloom.data.corpus import Corpus, DataConfig
from meshloom.data.rows import Row
from meshloom.data.tables import Table
from meshloom.data.tokenizer import Tokenizer
from meshloom.errors import require
from meshloom.models.encoder_decoder import EncoderDecoder, EncoderDecoderConfig
from meshloom.models.heads import Head
from meshloom.nn.attention import Segments
from meshloom.nn.context import Context
from meshloom.nn.vocab_loss import Penalties, vocab_loss
from meshloom.tasks.seq2seq import texts
from meshloom.tasks.seq2seq.config import LossConfig, PairsConfig, SpansConfig, TranslateConfig, Wording
from meshloom.tasks.seq2seq.metrics import text_scores
from meshloom.tasks.seq2seq.rows import PairRows, Pairs
from meshloom.tasks.seq2seq.spans import Spans
from meshloom.tasks.seq2seq.texts import worded
from meshloom.tasks.task import Dataset, Prediction, Raw, Rows, Task, counts, perplexity
from meshloom.tasks.user_code import call, is_function, load_function
from meshloom.training.evaluation import Evaluation
from meshloom.training.metrics import Count, Loss, Mean, Metrics

log = logging.getLogger(__name__)

L = TypeVar("L", bound=LossConfig)
P = TypeVar("P", bound=PairsConfig)
_AT_ONCE = 4096  # Texts to tokenise.


@dataclass(frozen=True)
class TextToText(Task[L]):
    training: bool = False

    sides = 2
    length = 512

    @classmethod
    def new_tokenizer(cls, raw: Raw, data: DataConfig, config: L) -> Tokenizer:
        for part in raw.values() if isinstance(raw, Mapping) else [raw]:
            if isinstance(part, Corpus) and part.is_prepared:
                return part.tokenizer()
        log.info("Training a tokenizer of up to %s tokens.", f"{data.vocab_size:,}")
        backend = bpe.train_for_pairs(
            cls.all_texts(raw, data, config), size=data.vocab_size, lowercase=bool(data.lowercase)
        )
        return Tokenizer(backend, name="the tokenizer trained on the data")

    @classmethod
    def all_texts(cls, raw: Raw, data: DataConfig, config: Any) -> Iterable[str]:
        if isinstance(raw, Corpus):
            return raw.texts()
        assert isinstance(raw, Table)
        # Joined, so that a sample of every other text still has both languages.
        return (f"{p.source} {p.target}" for p in texts.pairs(raw, data, config, labelled=True) if p)

    @property
    def head(self) -> Head:
        return Head("seq2seq")

    @property
    def end(self) -> int:
        return self.tokenizer.end

    @property
    def room(self) -> tuple[int, int]:
        return self.data.length, self.data.target_length or self.data.length

    @property
    def score_names(self) -> Sequence[str]:
        return ("loss", "perplexity", "accuracy", "token_accuracy")

    def for_training(self) -> Self:
        return replace(self, training=True)

    def forward(self, model: EncoderDecoder, rows: Rows, ctx: Context) -> tuple[Metrics, None]:
        def side(prefix: str) -> tuple[Segments, Context]:
            ids, positions, bits = (rows[prefix + name] for name in ("segments", "positions", "example_bits"))
            return Segments(ids, positions), ctx.for_tokens(bits, positions)

        (segments, decoding), counted = side("target_"), rows["target_segments"] > 0
        x = model.decode(rows["target_inputs"], segments, model.encode(rows["tokens"], *side("")), decoding)
        # An evaluation's loss is the plain one, so that those of different runs compare.
        penalties = (
            None if ctx.step_bits is None else Penalties(self.config.label_smoothing, self.config.z_loss)
        )
        total, right = vocab_loss(x, model.output_words, rows["target_tokens"], counted, ctx, penalties)
        weight, tokens = counted.sum(dtype=jnp.float32), (rows["segments"] > 0).sum() + counted.sum()
        metrics: Metrics = {
            **counts(rows),
            "tokens": Count(tokens),
            "fill": Mean(tokens, jnp.asarray(rows["segments"].size + counted.size)),
            "predictions": Count(counted.sum()),
            "loss": Loss(total, weight),
            "accuracy": Mean(right, weight),
        }
        return metrics, None

    def tokens(self, row: Arrays) -> list[int]:
        return super().tokens(row) + row["target_tokens"][row["target_segments"].astype(bool)].tolist()

    def marks(self, row: Arrays) -> Mapping[int, str]:
        return dict.fromkeys(range(len(super().tokens(row)), len(self.tokens(row))), "")

    def scores(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        figures = evaluation.figures
        return {"perplexity": perplexity(figures["loss"]), "token_accuracy": figures["accuracy"]}

    def flops(self, counts: Mapping[str, int]) -> float:
        assert isinstance(self.model, EncoderDecoderConfig)
        examples, targets = max(counts["examples"], 1), counts["predictions"]
        blocks = self.model.flops_per_pair(
            source=(counts["tokens"] - targets) / examples, target=targets / examples
        )
        return 3 * (examples * blocks + targets * 2 * self.model.embed * (self.model.vocab or 0))

    def _spans(self, corpus: Corpus, config: SpansConfig) -> Dataset:
        store = corpus.store(self.tokenizer)
        require(store.kind != "bert-records", f"{store.folders[0]} holds BERT's TFRecords. Give raw text.")
        spans = Spans(store, self.tokenizer, config, room=self.room)
        summary = f"{len(spans):,} windows of {store.tokens:,} tokens in {store.documents:,} documents"
        return Dataset(PairRows.of(spans), spans.fingerprint, summary)


class T5Pretrain(TextToText[SpansConfig]):
    Config = SpansConfig

    @classmethod
    def open(cls, paths: Sequence[str], data: DataConfig, *, cache: Path, labelled: bool = True) -> Raw:
        require(
            labelled,
            "Span corruption has nothing to predict. To write after each text, add --recipe seq2seq.",
        )
        require(not data.target_paths, "Span corruption makes its own targets. Leave out the files of those.")
        return Corpus(paths, data, cache=cache)

    @classmethod
    def adapt(cls, tokenizer: Tokenizer, config: SpansConfig) -> Tokenizer:
        return tokenizer.with_sentinels()

    def dataset(self, raw: Raw, *, labelled: bool = True) -> Dataset:
        assert isinstance(raw, Corpus)
        return self._spans(raw, self.config)


class PairsTask(TextToText[P]):
    skips_half_empty: ClassVar[bool] = False
    """Whether a pair with one empty side is a fault of the data, and not an example."""

    @classmethod
    def open(cls, paths: Sequence[str], data: DataConfig, *, cache: Path, labelled: bool = True) -> Raw:
        return texts.read_table(paths, data, labelled=labelled)

    @property
    def score_names(self) -> Sequence[str]:
        return (*self.wording(None).score_names, *super().score_names)

    def settled(self, raw: Raw, head: Head | None) -> Self:
        if not isinstance(raw, Table):
            return self
        return replace(self, data=texts.with_direction(raw.rows[0], self.data, self.config))

    def wording(self, part: str | None) -> Wording:
        return self.config

    def dataset(self, raw: Raw, *, labelled: bool = True) -> Dataset:
        assert isinstance(raw, Table)
        return self._pairs(raw, None, labelled=labelled)

    def prompts(self, texts: Sequence[str], places: Sequence[str]) -> list[list[int]]:
        wording, length = self.wording(None), self.data.length
        whole = [
            worded(Row(place, {}, ()).as_text(text, "text"), wording)
            for text, place in zip(texts, places, strict=True)
        ]
        prompts = [[*self.tokenizer.encode_with_sentinels(text), self.end] for text in whole]
        for ids, place in zip(prompts, places, strict=True):
            require(
                len(ids) <= length,
                f"{place}: this has {len(ids):,} tokens, and --length is {length}. Raise that.",
            )
        return prompts

    def predictions(self, dataset: Dataset, outputs: Sequence[Sequence[int]]) -> list[Prediction]:
        written = [self.tokenizer.decode(ids).strip() for ids in outputs]
        if self.skips_half_empty:
            written = [
                "" if pair.is_empty else text for pair, text in zip(dataset.records, written, strict=True)
            ]
        return [{"prediction": self._postprocessed(text, dataset.part)} for text in written]

    def scores_writing(self, dataset: Dataset) -> bool:
        return bool(dataset.prompts and self.wording(dataset.part).metrics)

    def written_scores(self, dataset: Dataset, predictions: Sequence[Prediction]) -> dict[str, Any]:
        return text_scores(
            [each["prediction"] for each in predictions], dataset.references, self.wording(dataset.part)
        )

    def _postprocessed(self, text: str, part: str | None) -> Any:
        function = self.wording(part).postprocess
        return call(function, text, place=f"On {text!r:.60}") if function else text

    def _pairs(self, table: Table, part: str | None, *, labelled: bool) -> Dataset:
        wording, notes, kept = self.wording(part), Counter[str](), list[texts.Pair]()
        for name in filter(is_function, wording.metrics):
            load_function(name)  # A wrong name shows now, and not at the first evaluation.
        for row, pair in zip(
            table.rows, texts.pairs(table, self.data, wording, labelled=labelled), strict=True
        ):
            if pair is None and not labelled:
                raise row.error(f"{wording.preprocess} leaves this out, but every record needs a prediction.")
            if pair is None:
                notes[f"left out by {wording.preprocess}"] += 1
            elif self.training and (any if self.skips_half_empty else all)((pair.is_empty, not pair.target)):
                notes["skipped as empty"] += 1
            else:
                kept.append(pair)
        tokenised = self._tokenised(kept, notes)
        examples = Pairs(tokenised if self.training else (listed := list(tokenised)))
        summary = f"{len(examples):,} {'pairs' if labelled else 'texts'}"
        dataset = Dataset(PairRows.of(examples), examples.fingerprint, summary, part=part, notes=notes)
        if self.training:
            return dataset
        references = [self._postprocessed(pair.target, part) if labelled else "" for pair in kept]
        return replace(dataset, records=kept, references=references, prompts=[source for source, _ in listed])

    def _tokenised(
        self, pairs: Sequence[texts.Pair], notes: Counter[str]
    ) -> Iterator[tuple[list[int], list[int]]]:
        def encoded(side: int) -> Iterator[list[int]]:
            groups = (pairs[start : start + _AT_ONCE] for start in range(0, len(pairs), _AT_ONCE))
            return itertools.chain.from_iterable(
                self.tokenizer.encode([str(p[side]) for p in some]) for some in groups
            )

        (length, target_length), end = self.room, self.end
        for source, target in zip(encoded(0), encoded(1), strict=True):
            too_long = len(source) >= length, len(target) >= target_length
            if any(too_long) and self.training and self.config.overlong == "drop":
                notes["dropped as too long"] += 1
                continue
            notes["with the source truncated"] += too_long[0]
            notes["with the target truncated"] += too_long[1]
            yield [*source[: length - 1], end], [*target[: target_length - 1], end]


class Translate(PairsTask[TranslateConfig]):
    Config = TranslateConfig
    skips_half_empty = True
