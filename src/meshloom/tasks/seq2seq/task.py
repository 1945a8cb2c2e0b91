"""What the tasks of an encoder-decoder share, and the one that needs no more than that: span corruption."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from meshloom.data.config import DataConfig
from meshloom.data.corpus import Corpus
from meshloom.data.table import Table
from meshloom.errors import InputError, require
from meshloom.models.config import Head
from meshloom.models.encoder_decoder import EncoderDecoder, EncoderDecoderConfig
from meshloom.models.registry import FAMILIES
from meshloom.nn.context import Context
from meshloom.nn.log_probs import NO_PENALTIES, Penalties, token_log_probs
from meshloom.nn.unpadding import unpad, without_padding
from meshloom.readers.rows import Row
from meshloom.tasks.features import Dataset, Features, Mode, Records
from meshloom.tasks.seq2seq import texts
from meshloom.tasks.seq2seq.batches import PairExamples, Seq2SeqBatch, Source
from meshloom.tasks.seq2seq.config import LossConfig, SpansConfig
from meshloom.tasks.seq2seq.spans import CorruptedSpans
from meshloom.tasks.shared.batches import blank_tokens
from meshloom.tasks.shared.losses import counts, next_token_metrics
from meshloom.tasks.shared.metrics import perplexity
from meshloom.tasks.task import Objective, Scores, Task
from meshloom.tokenization import bpe
from meshloom.tokenization.tokenizer import Tokenizer
from meshloom.training.evaluation import Evaluation
from meshloom.training.metrics import Count, Mean, Metrics

log = logging.getLogger(__name__)

L = TypeVar("L", bound=LossConfig)


class Seq2SeqFeatures(Features[L]):
    def train_tokenizer(self, records: Records) -> Tokenizer:
        for part in records.values() if isinstance(records, Mapping) else [records]:
            if isinstance(part, Corpus) and part.is_prepared:
                return part.tokenizer()
        if isinstance(records, Table):
            return self.cached_tokenizer(records, lambda: self._trained_tokenizer(records))
        return self._trained_tokenizer(records)

    def _trained_tokenizer(self, records: Records) -> Tokenizer:
        log.info("Training a tokenizer of up to %s tokens.", f"{self.data.vocab_size:,}")
        backend = bpe.train_for_pairs(
            self._texts(records, self.config), size=self.data.vocab_size, lowercase=bool(self.data.lowercase)
        )
        return Tokenizer(backend, name="the tokenizer trained on the data")

    def blank_row(self) -> Seq2SeqBatch:
        source, target = self.max_lengths
        return Seq2SeqBatch(blank_tokens(source), blank_tokens(target), labels=np.zeros(target, np.int32))

    def shown_labels(self, row: Seq2SeqBatch, tokenizer: Tokenizer) -> Mapping[int, str]:
        return dict.fromkeys(range(row.source.mask.sum(), len(row.token_ids())), "")

    @property
    def max_lengths(self) -> tuple[int, int]:
        """Of a source and of a target."""
        return self.data.length, self.data.target_length or self.data.length

    def examples(self, *sources: Source) -> PairExamples:
        assert isinstance(self.model, EncoderDecoderConfig)
        return PairExamples(*sources, start_id=self.model.decoder_start_id)

    def first_ids(self, tokenizer: Tokenizer) -> list[int]:
        """What each source and each target begins with."""
        assert isinstance(self.model, EncoderDecoderConfig)
        bos = tokenizer.find("bos") if self.model.texts_start_with_bos else None
        return [] if bos is None else [bos]

    def _texts(self, records: Records, config: Any) -> Iterable[str]:
        if isinstance(records, Mapping):
            parts = records.items()
            return (text for name, part in parts for text in self._texts(part, config.mixture[name]))
        if isinstance(records, Corpus):
            return records.texts()
        assert isinstance(records, Table)
        return map(_training_text, texts.pairs(records, self.data, config, Counter(), labelled=True))

    def _corrupted_spans(self, corpus: Corpus, tokenizer: Tokenizer, config: SpansConfig) -> Dataset:
        store = corpus.store(tokenizer)
        require(store.kind != "bert-records", f"{store.folders[0]} holds BERT's TFRecords. Give raw text.")
        spans = CorruptedSpans(store, tokenizer, config, capacity=self.max_lengths)
        summary = f"{len(spans):,} windows of {store.tokens:,} tokens in {store.documents:,} documents"
        return Dataset(self.examples(spans), spans.fingerprint, summary)


def _training_text(pair: texts.Pair) -> str:
    if pair.ids:
        raise InputError(
            f"{pair.ids.location}: this holds ids, and no text to train a tokenizer on. Name the one that "
            "made them with --tokenizer, or its model with --init."
        )
    # Joined, so that a sample of every other text still has both languages.
    return f"{pair.source} {pair.target}"


class Seq2SeqObjective(Objective[L]):
    @property
    def head(self) -> Head:
        return Head("seq2seq")

    def __call__(self, model: EncoderDecoder, batch: Seq2SeqBatch, ctx: Context) -> tuple[Metrics, None]:
        hidden = model(batch.source, batch.target, ctx)
        # An evaluation's loss is the plain one, so that those of different runs compare.
        penalties = NO_PENALTIES
        if ctx.is_training:
            penalties = Penalties(self.config.label_smoothing, self.config.z_loss)
        segments = without_padding(batch.target.segments, ctx.layout)
        hidden, labels, mask = (unpad(x, segments) for x in (hidden, batch.labels, batch.target.mask))
        result = token_log_probs(
            hidden, model.output_embeddings, labels, mask, ctx, penalties, may_round=ctx.is_training
        )
        tokens = batch.source.mask.sum() + mask.sum()
        metrics: Metrics = {
            **counts(batch.source),
            "tokens": Count(tokens),
            "fill": Mean(tokens, jnp.asarray(batch.source.computed + batch.target.computed)),
            **next_token_metrics(result, mask),
        }
        return metrics, None

    def flops(self, counts: Mapping[str, int]) -> float:
        assert isinstance(self.model, EncoderDecoderConfig)
        examples = max(counts["examples"], 1)
        targets = counts["predictions"]
        sources = counts["tokens"] - targets
        blocks = examples * self.model.flops_per_pair(source=sources / examples, target=targets / examples)
        logits = targets * 2 * self.model.embed * (self.model.vocab or 0)
        return 3 * (blocks + logits)


class Seq2SeqScores(Scores[L]):
    @property
    def names(self) -> Sequence[str]:
        return ("loss", "perplexity", "accuracy", "token_accuracy")

    def compute(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        figures = evaluation.figures
        return {"perplexity": perplexity(figures["loss"]), "token_accuracy": figures["accuracy"]}


class SpanCorruptionFeatures(Seq2SeqFeatures[SpansConfig]):
    def rows(self, data: DataConfig, mode: Mode) -> Iterator[Row]:
        raise InputError(
            "Span corruption has nothing to predict. To generate after each text, add --recipe seq2seq."
        )

    def read(self, data: DataConfig, mode: Mode) -> Records:
        require(not data.target_paths, "Span corruption makes its own targets. Leave out the files of those.")
        return Corpus(data.paths, data, cache=self.cache)

    def adapt_tokenizer(self, tokenizer: Tokenizer) -> Tokenizer:
        return tokenizer.with_sentinels()

    def dataset(self, records: Records, tokenizer: Tokenizer, mode: Mode) -> Dataset:
        assert isinstance(records, Corpus)
        return self._corrupted_spans(records, tokenizer, self.config)


T5_PRETRAIN = Task(
    name="t5-pretrain",
    head="seq2seq",
    config=SpansConfig,
    features=SpanCorruptionFeatures,
    objective=Seq2SeqObjective,
    scores=Seq2SeqScores,
    default_model=FAMILIES["t5"].sizes["small"],
    default_length=512,
    predicts_as="seq2seq",
)
