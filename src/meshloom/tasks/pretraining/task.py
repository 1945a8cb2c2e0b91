"""The pretraining task: which examples a store gives, and the loss on them."""

import logging
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
import tokenizers

from meshloom.data.config import DataConfig
from meshloom.data.corpus import Corpus
from meshloom.errors import require
from meshloom.mesh.tuning import tuning
from meshloom.models.config import Head, ModelConfig
from meshloom.models.heads import MaskedLM
from meshloom.models.registry import FAMILIES, family_of
from meshloom.nn.context import Context
from meshloom.nn.embedding import cross_entropy
from meshloom.tasks.features import Dataset, Features, Mode, Records
from meshloom.tasks.pretraining.batches import MaskedBatch, row_capacity
from meshloom.tasks.pretraining.from_records import RecordExamples
from meshloom.tasks.pretraining.from_text import TextExamples
from meshloom.tasks.pretraining.masking import PretrainingConfig
from meshloom.tasks.shared.batches import blank_tokens
from meshloom.tasks.shared.losses import counts, masked_sum
from meshloom.tasks.task import Objective, Scores, Task
from meshloom.tokenization.tokenizer import Tokenizer
from meshloom.training.metrics import Count, Loss, Mean, Metrics

log = logging.getLogger(__name__)


class PretrainingFeatures(Features[PretrainingConfig]):
    def read(self, data: DataConfig, mode: Mode) -> Records:
        return Corpus(data.paths, data, cache=self.cache)

    def dataset(self, records: Records, tokenizer: Tokenizer, mode: Mode) -> Dataset:
        assert isinstance(records, Corpus)
        config = self.config
        store = records.store(tokenizer)
        require(
            predicts_next_sentence(self.model) or not config.next_sentence,
            "Predicting the next sentence needs BERT with 2 token types. Use --set task.next_sentence=false.",
        )
        if store.kind == "text" and isinstance(tokenizer.backend.decoder, tokenizers.decoders.ByteLevel):
            log.warning(
                "The text was prepared without its line breaks, so this byte-level tokenizer joins each "
                "line's last word to the next one's first. To keep them, add --set data.verbatim=true."
            )
        if store.kind != "bert-records":
            from_text = TextExamples(store, tokenizer, config, length=self.data.length, cache=self.cache)
            return Dataset(from_text, store.fingerprint, str(from_text))
        require(
            config == PretrainingConfig(next_sentence=config.next_sentence),
            "TFRecords come with their masks, so task.mask_rate, task.max_predictions and task.whole_word "
            "would do nothing. Leave them unset, or train from the text.",
        )
        from_records = RecordExamples(store, tokenizer, length=self.data.length, cache=self.cache)
        return Dataset(from_records, store.fingerprint, str(from_records))

    def blank_row(self) -> MaskedBatch:
        length = self.data.length
        predictions = self.config.predictions_per_row(length)
        _, _, examples = row_capacity(length=length, predictions=predictions)
        return MaskedBatch(
            tokens=blank_tokens(length, with_types=True),
            indices=np.zeros(predictions, np.int32),
            labels=np.zeros(predictions, np.int32),
            mask=np.zeros(predictions, bool),
            shows_mask=np.zeros(predictions, bool),
            cls_indices=np.zeros(examples, np.int32),
            is_random_next=np.zeros(examples, bool),
            is_example=np.zeros(examples, bool),
        )

    def shown_labels(self, row: MaskedBatch, tokenizer: Tokenizer) -> Mapping[int, str]:
        return {
            index: tokenizer.readable([label]).strip(" ") for index, label in row.labels_by_index().items()
        }


class PretrainingObjective(Objective[PretrainingConfig]):
    @property
    def head(self) -> Head:
        return Head("pretraining" if "pretraining" in family_of(self.model).classes else "masked-lm")

    def __call__(self, model: MaskedLM, batch: MaskedBatch, ctx: Context) -> tuple[Metrics, None]:
        indices = jnp.asarray(batch.indices)
        if self.config.next_sentence:
            indices = jnp.concatenate([indices, batch.cls_indices], axis=1)
        hidden = model.encoder(batch.tokens, ctx, indices)
        masked_hidden, cls_hidden = jnp.split(hidden, [batch.labels.shape[1]], axis=1)
        logits = model.word_logits(masked_hidden, ctx)
        losses, is_correct = cross_entropy(logits, batch.labels, online=tuning(ctx.layout).online_softmax)
        metrics = counts(batch.tokens)
        metrics |= {
            "predictions": Count(batch.mask.sum()),
            "mlm_loss": Loss(*masked_sum(losses, batch.mask)),
            "accuracy": Mean(*masked_sum(is_correct, batch.mask)),
            # Leaves out the predictions at which the model is shown a token, half the time the right one.
            "mask_loss": Mean(*masked_sum(losses, batch.shows_mask)),
        }
        if self.config.next_sentence:
            losses, is_correct = cross_entropy(
                model.pair_logits(cls_hidden, ctx), batch.is_random_next.astype(int)
            )
            metrics["nsp_loss"] = Loss(*masked_sum(losses, batch.is_example))
            metrics["nsp_accuracy"] = Mean(*masked_sum(is_correct, batch.is_example))
        return metrics, None

    def flops(self, counts: Mapping[str, int]) -> float:
        return super().flops(counts) + 6 * counts["predictions"] * self.model.embed * self.model.word_size


class PretrainingScores(Scores[PretrainingConfig]):
    @property
    def names(self) -> Sequence[str]:
        nsp_names = ("nsp_loss", "nsp_accuracy") if self.config.next_sentence else ()
        return ("loss", "mlm_loss", "mask_loss", "accuracy", *nsp_names)


def predicts_next_sentence(model: ModelConfig) -> bool:
    return model.uses_token_types and "pretraining" in family_of(model).classes


BERT_PRETRAIN = Task(
    name="bert-pretrain",
    head="masked-lm",
    config=PretrainingConfig,
    features=PretrainingFeatures,
    objective=PretrainingObjective,
    scores=PretrainingScores,
    default_model=FAMILIES["bert"].sizes["base"],
    default_length=128,
    inference_defaults=lambda head: {"task.next_sentence": False} if head.kind == "masked-lm" else {},
    predicts_as="fill-mask",
)
