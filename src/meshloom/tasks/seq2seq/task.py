"""The loss of an encoder-decoder, and the task that needs no more than that: span corruption."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import jax.numpy as jnp

from meshloom.data.batches import Arrays
from meshloom.data.corpus import Corpus, DataConfig
from meshloom.errors import require
from meshloom.models import t5
from meshloom.models.encoder_decoder import EncoderDecoder, EncoderDecoderConfig
from meshloom.models.heads import ModelConfig
from meshloom.nn.context import Context
from meshloom.nn.segments import Segments
from meshloom.nn.vocab_loss import Penalties, vocab_loss
from meshloom.readers.tables import Table
from meshloom.tasks.seq2seq import texts
from meshloom.tasks.seq2seq.config import LossConfig, SpansConfig
from meshloom.tasks.seq2seq.rows import PairRows
from meshloom.tasks.seq2seq.spans import Spans
from meshloom.tasks.task import Dataset, Raw, Rows, Task, blank_row, counts, perplexity, token_metrics
from meshloom.tokenization import bpe
from meshloom.tokenization.tokenizer import Tokenizer
from meshloom.training.evaluation import Evaluation
from meshloom.training.metrics import Count, Mean, Metrics

log = logging.getLogger(__name__)

L = TypeVar("L", bound=LossConfig)


@dataclass(frozen=True)
class TextToText(Task[L]):
    training: bool = False

    kind = "seq2seq"
    usual_model: ClassVar[ModelConfig] = t5.SIZES["small"]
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

        segments, decoding = side("target_")
        counted = rows["target_segments"] > 0
        x = model.decode(rows["target_inputs"], segments, model.encode(rows["tokens"], *side("")), decoding)
        # An evaluation's loss is the plain one, so that those of different runs compare.
        penalties = (
            None if ctx.step_bits is None else Penalties(self.config.label_smoothing, self.config.z_loss)
        )
        total, right = vocab_loss(x, model.output_words, rows["target_tokens"], counted, ctx, penalties)
        tokens = (rows["segments"] > 0).sum() + counted.sum()
        metrics: Metrics = {
            **counts(rows),
            "tokens": Count(tokens),
            "fill": Mean(tokens, jnp.asarray(rows["segments"].size + counted.size)),
            **token_metrics(total, right, counted=counted),
        }
        return metrics, None

    def blank_row(self) -> Arrays:
        source, target = map(blank_row, self.room)
        del source["types"]
        target["inputs"] = target.pop("types")
        return source | {f"target_{name}": values for name, values in target.items()}

    def tokens(self, row: Arrays) -> list[int]:
        return super().tokens(row) + row["target_tokens"][row["target_segments"].astype(bool)].tolist()

    def marks(self, row: Arrays) -> Mapping[int, str]:
        return dict.fromkeys(range(len(super().tokens(row)), len(self.tokens(row))), "")

    def scores(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        figures = evaluation.figures
        return {"perplexity": perplexity(figures["loss"]), "token_accuracy": figures["accuracy"]}

    def flops(self, counts: Mapping[str, int]) -> float:
        assert isinstance(self.model, EncoderDecoderConfig)
        examples = max(counts["examples"], 1)
        targets = counts["predictions"]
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
