"""The task: where a question's passages come from, and how its answers are scored."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from meshloom.data.config import DataConfig
from meshloom.data.table import Table
from meshloom.errors import InputError, require
from meshloom.models.config import Head
from meshloom.models.decoder import CausalLM
from meshloom.models.registry import FAMILIES
from meshloom.nn.context import Context
from meshloom.readers.rows import Column
from meshloom.retrieve.index import Index, local_folder
from meshloom.retrieve.passages import Passage
from meshloom.retrieve.reranker import Reranker
from meshloom.retrieve.retriever import Retriever, probes_for
from meshloom.storage.checksums import fingerprint
from meshloom.storage.paths import absolute, absolute_if_there, locate
from meshloom.tasks.features import Dataset, Features, Mode, Records
from meshloom.tasks.lm.causal import NextTokenObjective, predicted_tokens, require_text
from meshloom.tasks.rag import sampling
from meshloom.tasks.rag.config import RagConfig
from meshloom.tasks.rag.prompts import Answers, PromptBuilder, RagBatch
from meshloom.tasks.rag.questions import Question, rag_columns, read_question
from meshloom.tasks.shared.batches import Batch, blank_row
from meshloom.tasks.shared.metrics import perplexity, rouge
from meshloom.tasks.task import Generation, Prediction, Prompt, Scores, Task
from meshloom.tokenization.tokenizer import Tokenizer
from meshloom.training.evaluation import Evaluation
from meshloom.training.metrics import Count, Metrics

_AVERAGED_STEPS = 20


class Retrieved(NamedTuple):
    question: Question
    prompt: list[int]
    passages: Sequence[tuple[Passage, float]]
    """The best `k` with their scores."""
    used: int
    """How many of those fit in the prompt."""

    def shown_passages(self) -> list[dict[str, Any]]:
        return [
            {"id": passage.id, "title": passage.title, "text": passage.text, "score": score}
            | ({"wikipedia_id": passage.page} if passage.page else {})
            | dict(zip(("start_paragraph_id", "end_paragraph_id"), passage.paragraphs, strict=False))
            for passage, score in self.passages[: self.used]
        ]


class RagFeatures(Features[RagConfig]):
    @staticmethod
    def usual_columns(data: DataConfig) -> Sequence[Column]:
        return rag_columns(data)

    def texts(self, table: Table) -> Iterator[str]:
        for row in table:
            question = read_question(row, self.data, labelled=True)
            yield from (question.text, *question.answers)

    def resolve(self, records: Records, tokenizer: Tokenizer, head: Head | None) -> Self:
        config = self.config.resolved(tokenizer)
        config = replace(
            config,
            index=config.index and absolute(config.index),
            retrieved=config.retrieved and absolute(config.retrieved),
            encoder=config.encoder and absolute_if_there(config.encoder),
            reranker=config.reranker and _lasting(config.reranker),
        )
        if config.retrieval and config.index:
            config = replace(config, search="exact" if self._probes is None else "approximate")
        return self.with_config(config)

    def dataset(self, records: Records, tokenizer: Tokenizer, mode: Mode) -> Dataset:
        assert isinstance(records, Table)
        config = self.config
        notes = Counter[str]()
        questions = [read_question(row, self.data, labelled=mode != "predict") for row in records]
        if mode != "predict":
            notes["skipped for having no answer"] = sum(not each.answers for each in questions)
            questions = [each for each in questions if each.answers]
            if not questions:
                raise records[0].error(
                    "no question here has an answer. Name their column with --set data.label_field=NAME. "
                    "For a test file, use `meshloom predict`."
                )
        builder = self.prompt_builder(tokenizer)
        question_ids = builder.questions(questions)
        answers = self._answers(questions, question_ids, builder, notes)
        candidates = self.candidates(questions, training=mode == "train", cacheable=True)
        # Only training draws its passages. Otherwise a question gets the best.
        temperature = config.temperature if mode == "train" else 0
        examples = Answers(question_ids, answers, candidates, builder, k=config.k, temperature=temperature)
        summary = f"{len(questions):,} questions"
        if mode != "predict":
            summary = f"{len(answers):,} answers to {summary}"
        if mode == "train":
            source = self._retriever and [config.retrieval == "random", self._retriever.fingerprint]
            return Dataset(examples, fingerprint(question_ids, answers, source), summary, notes=notes)
        retrieved = self.retrieve(questions, question_ids, candidates, builder)
        references = [list(each.answers) for each in questions]
        prompts = [each.prompt for each in retrieved]
        return Dataset(examples, "", summary, retrieved, references, prompts, notes=notes)

    def blank_row(self) -> RagBatch:
        length = self.data.length
        row = blank_row(length, labels=self.data.target_length or length)
        return RagBatch(**vars(row), is_trimmed=np.zeros(length, bool))

    def shown_labels(self, row: Batch, tokenizer: Tokenizer) -> Mapping[int, str]:
        return predicted_tokens(row)

    def prompt_builder(self, tokenizer: Tokenizer) -> PromptBuilder:
        index = self._retriever.index if self._retriever else None
        return PromptBuilder(self.config, tokenizer, index, length=self.data.length)

    def candidates(
        self, questions: Sequence[Question], *, training: bool, cacheable: bool
    ) -> sampling.Candidates | None:
        retriever = self._retriever
        if retriever is None:
            return None
        config = self.config
        texts = [each.text for each in questions]
        count = min(config.candidates if training else config.k, len(retriever.index))
        if config.retrieval == "random":
            return sampling.from_hits(sampling.at_random(texts, count, passages=len(retriever.index)))
        if config.retrieval == "live" or not cacheable:
            return sampling.when_needed(retriever, texts, count)
        file = local_folder(config.retrieved) if training and config.retrieved else None
        hits = retriever.cached(texts, count, file)
        retriever.release()
        return sampling.from_hits(hits)

    def retrieve(
        self,
        questions: Sequence[Question],
        question_ids: Sequence[list[int]],
        candidates: sampling.Candidates | None,
        builder: PromptBuilder,
    ) -> list[Retrieved]:
        nothing = np.zeros((2, len(questions), 0), int)
        all_numbers, all_scores = candidates(np.arange(len(questions))) if candidates else nothing
        retrieved = []
        for question, ids, numbers, scores in zip(
            questions, question_ids, all_numbers, all_scores, strict=True
        ):
            prompt = builder.prompt(ids, numbers.tolist())
            passages = self._retriever.index.at(numbers) if self._retriever else []
            scored = list(zip(passages, scores.tolist(), strict=True))
            retrieved.append(Retrieved(question, prompt.ids, scored, prompt.passages))
        return retrieved

    def _answers(
        self,
        questions: Sequence[Question],
        question_ids: Sequence[list[int]],
        builder: PromptBuilder,
        notes: Counter[str],
    ) -> list[tuple[int, list[int]]]:
        """They are truncated alike with passages and without, so that perplexities compare."""
        limit = None if self.config.answers == "all" else 1
        owners = [number for number, each in enumerate(questions) for _ in each.answers[:limit]]
        encoded = builder.answers([text for each in questions for text in each.answers[:limit]])
        answers = []
        for number, ids in zip(owners, encoded, strict=True):
            capacity = min(self.data.length - len(question_ids[number]), self.data.target_length or len(ids))
            notes["with the answer truncated"] += len(ids) > capacity
            answers.append((number, ids[:capacity]))
        return answers

    @functools.cached_property
    def _retriever(self) -> Retriever | None:
        config = self.config
        if config.retrieval is None:
            return None
        if config.index is None:
            raise InputError("Retrieval needs --index DIR. To do without, add --set task.retrieval=none.")
        require(
            config.retrieved is None or config.retrieval == "cached",
            "task.retrieved names a file that only cached retrieval uses. Add --set task.retrieval=cached, "
            "or --set task.retrieved=none.",
        )
        index = Index.open(config.index)
        require(config.k <= len(index), f"task.k is {config.k}, but the index has {len(index)}. Lower it.")
        return Retriever(
            index,
            encoder=config.encoder,
            probes=self._probes,
            layout=self.layout,
            cache=self.cache,
            reranker=Reranker(_lasting(config.reranker), cache=self.cache) if config.reranker else None,
            rerank_depth=config.rerank_depth,
        )

    @property
    def _probes(self) -> int | None:
        return probes_for(self.config.index or "", self.config.search, self.config.probes)


def _lasting(model: str) -> str:
    """A name that holds in any working folder. A run stands for its export."""
    export = locate(model) / "export"
    return absolute_if_there(str(export) if (export / "config.json").is_file() else model)


class RagObjective(NextTokenObjective):
    def __call__(self, model: CausalLM, batch: Batch, ctx: Context) -> tuple[Metrics, None]:
        assert isinstance(batch, RagBatch)
        metrics, _ = super().__call__(model, batch, ctx)
        return {**metrics, "trimmed": Count(batch.is_trimmed.sum())}, None


class RagScores(Scores[RagConfig]):
    @property
    def names(self) -> Sequence[str]:
        of_texts = ("rouge_l",) if self.config.rouge else ()
        return ("loss", "perplexity", "accuracy", *of_texts)

    def compute(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        scores = {"perplexity": perplexity(evaluation.figures["loss"]), "questions": len(dataset.records)}
        found = [
            any(question.is_answered_by(passage) for passage, _ in passages)
            for question, _, passages, _ in dataset.records
            if question.gold_ids or question.gold_titles
        ]
        if found and self.config.retrieval:
            scores["recall"] = float(np.mean(found))
        return scores

    def predictions(self, dataset: Dataset, outputs: Sequence[Sequence[int]]) -> list[Prediction]:
        return [
            {
                **({} if retrieved.question.id is None else {"id": retrieved.question.id}),
                "question": retrieved.question.text,
                "prediction": self.tokenizer.decode(ids).strip(),
                "passages": retrieved.shown_passages(),
            }
            for retrieved, ids in zip(dataset.records, outputs, strict=True)
        ]

    def running(self, row: Mapping[str, Any], previous: Mapping[str, Any]) -> dict[str, Any]:
        """The plain mean at first, and then an exponential one, which a resume can take up from the log."""
        loss = row["loss"]
        average = previous.get("average_loss")
        if average is None or not math.isfinite(average):
            average = loss
        elif math.isfinite(loss):
            average += (loss - average) / min(row["step"], _AVERAGED_STEPS)
        return {
            "perplexity": perplexity(loss),
            "average_loss": average,
            "average_perplexity": perplexity(average),
        }


class RagGeneration(Generation[RagFeatures]):
    @property
    def stop_ids(self) -> tuple[int, ...]:
        return self.tokenizer.stop_ids

    def prompts(self, texts: Sequence[str], locations: Sequence[str]) -> list[Prompt]:
        require_text(texts, locations)
        questions = [
            Question(location, text.strip()) for text, location in zip(texts, locations, strict=True)
        ]
        builder = self.features.prompt_builder(self.tokenizer)
        candidates = self.features.candidates(questions, training=False, cacheable=False)
        retrieved = self.features.retrieve(questions, builder.questions(questions), candidates, builder)
        return [Prompt(each.prompt, {"passages": each.shown_passages()}) for each in retrieved]

    def is_scored(self, dataset: Dataset) -> bool:
        return self.features.config.rouge

    def scores(self, dataset: Dataset, predictions: Sequence[Prediction]) -> dict[str, Any]:
        return rouge([each["prediction"] for each in predictions], dataset.references, kinds="L")


RAG = Task(
    name="rag",
    head="lm",
    config=RagConfig,
    features=RagFeatures,
    objective=RagObjective,
    scores=RagScores,
    generation=RagGeneration,
    default_model=FAMILIES["gpt2"].sizes["small"],
    default_length=512,
)


def for_kilt(prediction: Prediction) -> dict[str, Any]:
    """A line of a submission. A passage that is from none of KILT's pages gets an id that no page has."""
    provenance = [{"wikipedia_id": f"passage:{each['id']}"} | each for each in prediction["passages"]]
    output = [{"answer": prediction["prediction"], "provenance": provenance}]
    return {
        "id": prediction.get("id", prediction["question"]),
        "input": prediction["question"],
        "output": output,
    }
