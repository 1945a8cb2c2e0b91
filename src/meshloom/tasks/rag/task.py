"""The task: where a question's passages come from, and how its answers are scored."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from meshloom.data.batches import Arrays
from meshloom.data.corpus import DataConfig
from meshloom.errors import InputError, require
from meshloom.models.heads import Head, Headed
from meshloom.nn.context import Context
from meshloom.readers.tables import Table
from meshloom.retrieve.index import APPROXIMATE, Index, local_folder
from meshloom.retrieve.passages import Passage
from meshloom.retrieve.retriever import Retriever
from meshloom.storage.checksums import fingerprint
from meshloom.storage.paths import absolute, locate
from meshloom.tasks.lm.causal import Causal, require_text
from meshloom.tasks.rag import drawing
from meshloom.tasks.rag.config import RagConfig
from meshloom.tasks.rag.prompts import Answers, Budget
from meshloom.tasks.rag.questions import Question, read_question
from meshloom.tasks.scores import rouge
from meshloom.tasks.task import Dataset, Prediction, Raw, Rows, blank_row, perplexity
from meshloom.training.evaluation import Evaluation
from meshloom.training.metrics import Count, Metrics

_AVERAGED_STEPS = 20


class Asked(NamedTuple):
    question: Question
    prompt: list[int]
    passages: Sequence[tuple[Passage, float]]
    """The best `k` with their scores."""
    used: int
    """How many of those the prompt has room for."""


@dataclass(frozen=True)
class Rag(Causal[RagConfig]):
    training: bool = False
    """Only training draws its passages. Otherwise a question gets the best."""
    lent: Retriever | None = None

    Config = RagConfig
    length = 512

    @classmethod
    def texts(cls, table: Table, data: DataConfig) -> Iterator[str]:
        for row in table.rows:
            question = read_question(row, data, labelled=True)
            yield from (question.text, *question.answers)

    @property
    def score_names(self) -> Sequence[str]:
        return ("loss", "perplexity", "accuracy", *["rouge_l"] * self.config.rouge)

    def settled(self, raw: Raw, head: Head | None) -> Self:
        index, retrieved = (path and absolute(path) for path in (self.config.index, self.config.retrieved))
        encoder = self.config.encoder
        encoder = absolute(encoder) if encoder and locate(encoder).exists() else encoder
        config = replace(self.config, index=index, retrieved=retrieved, encoder=encoder)
        if config.retrieval and config.index:
            config = replace(config, search="exact" if self._probes is None else "approximate")
        return self.with_config(config)

    def for_training(self) -> Self:
        return replace(self, training=True, lent=self._retriever)

    def dataset(self, raw: Raw, *, labelled: bool = True) -> Dataset:
        assert isinstance(raw, Table)
        config = self.config
        notes = Counter[str]()
        questions = [read_question(row, self.data, labelled=labelled) for row in raw.rows]
        if labelled:
            notes["skipped for having no answer"] = sum(not each.answers for each in questions)
            questions = [each for each in questions if each.answers]
            if not questions:
                raise raw.rows[0].error(
                    "no question here has an answer. Name their column with --set data.label_field=NAME. "
                    "For a test file, use `meshloom predict`."
                )
        asked = self._budget.questions(questions)
        answers = self._answers(questions, asked, notes)
        candidates = self._candidates(questions)
        temperature = config.temperature if self.training else 0
        examples = Answers(asked, answers, candidates, self._budget, k=config.k, temperature=temperature)
        summary = f"{len(answers):,} answers to " * labelled + f"{len(questions):,} questions"
        if self.training:
            source = self._retriever and [config.retrieval == "random", self._retriever.fingerprint]
            return Dataset(examples, fingerprint(asked, answers, source), summary, notes=notes)
        records = self._asked(questions, asked, candidates)
        references = [list(each.answers) for each in questions]
        return Dataset(examples, "", summary, records, references, [x.prompt for x in records], notes=notes)

    def prepare(
        self, texts: Sequence[str], places: Sequence[str]
    ) -> tuple[list[list[int]], list[dict[str, Any]]]:
        require_text(texts, places)
        questions = [Question(place, text.strip()) for text, place in zip(texts, places, strict=True)]
        records = self._asked(
            questions, self._budget.questions(questions), self._candidates(questions, keep=False)
        )
        return [each.prompt for each in records], [{"passages": _shown(each)} for each in records]

    def forward(self, model: Headed, rows: Rows, ctx: Context) -> tuple[Metrics, None]:
        return {**super().forward(model, rows, ctx)[0], "trimmed": Count(rows["trimmed"].sum())}, None

    def blank_row(self) -> Arrays:
        length = self.data.length
        return blank_row(length, places=self.data.target_length or length) | {
            "trimmed": np.zeros(length, bool)
        }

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

    def scores(self, dataset: Dataset, evaluation: Evaluation) -> dict[str, Any]:
        scores = {**super().scores(dataset, evaluation), "questions": len(dataset.records)}
        found = [
            any(question.is_answered_by(passage) for passage, _ in passages)
            for question, _, passages, _ in dataset.records
            if question.right or question.right_titles
        ]
        return scores | ({"recall": float(np.mean(found))} if found and self.config.retrieval else {})

    def scores_writing(self, dataset: Dataset) -> bool:
        return self.config.rouge

    def written_scores(self, dataset: Dataset, predictions: Sequence[Prediction]) -> dict[str, Any]:
        return rouge([each["prediction"] for each in predictions], dataset.references, kinds="L")

    def predictions(self, dataset: Dataset, outputs: Sequence[Sequence[int]]) -> list[Prediction]:
        return [
            {
                **({} if asked.question.id is None else {"id": asked.question.id}),
                "question": asked.question.text,
                "prediction": self.tokenizer.decode(ids).strip(),
                "passages": _shown(asked),
            }
            for asked, ids in zip(dataset.records, outputs, strict=True)
        ]

    def _answers(
        self, questions: Sequence[Question], asked: Sequence[list[int]], notes: Counter[str]
    ) -> list[tuple[int, list[int]]]:
        """They are cut alike with passages and without, so that perplexities compare."""
        most = None if self.config.answers == "all" else 1
        answers = []
        owners = [number for number, each in enumerate(questions) for _ in each.answers[:most]]
        encoded = self._budget.answers([text for each in questions for text in each.answers[:most]])
        for number, tokens in zip(owners, encoded, strict=True):
            room = min(self.data.length - len(asked[number]), self.data.target_length or len(tokens))
            notes["with the answer truncated"] += len(tokens) > room
            answers.append((number, tokens[:room]))
        return answers

    def _candidates(self, questions: Sequence[Question], *, keep: bool = True) -> drawing.Candidates | None:
        if (retriever := self._retriever) is None:
            return None
        config = self.config
        texts = [each.text for each in questions]
        passages = len(retriever.index)
        count = min(config.candidates if self.training else config.k, passages)
        if config.retrieval == "random":
            return drawing.from_hits(drawing.at_random(texts, count, passages=passages))
        if config.retrieval == "live" or not keep:
            return drawing.when_needed(retriever, texts, count)
        file = local_folder(config.retrieved) if self.training and config.retrieved else None
        hits = retriever.cached(texts, count, file)
        retriever.release()
        return drawing.from_hits(hits)

    def _asked(
        self, questions: Sequence[Question], asked: Sequence[list[int]], candidates: drawing.Candidates | None
    ) -> list[Asked]:
        nothing = np.zeros((2, len(questions), 0), int)
        numbers, scores = candidates(np.arange(len(questions))) if candidates else nothing
        records = []
        for question, tokens, best, of_best in zip(questions, asked, numbers, scores, strict=True):
            prompt = self._budget.prompt(tokens, best.tolist())
            passages = self._retriever.index.at(best) if self._retriever else []
            scored = list(zip(passages, of_best.tolist(), strict=True))
            records.append(Asked(question, prompt.tokens, scored, prompt.passages))
        return records

    @functools.cached_property
    def _budget(self) -> Budget:
        index = self._retriever.index if self._retriever else None
        return Budget(self.config, self.tokenizer, index, length=self.data.length)

    @functools.cached_property
    def _retriever(self) -> Retriever | None:
        config = self.config
        if self.lent or config.retrieval is None:
            return self.lent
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
            index, encoder=config.encoder, probes=self._probes, layout=self.layout, cache=self.cache
        )

    @property
    def _probes(self) -> int | None:
        search = self.config.search
        has_cells = (local_folder(self.config.index or "") / APPROXIMATE).exists()
        return self.config.probes if search == "approximate" or (search == "auto" and has_cells) else None


def _shown(asked: Asked) -> list[dict[str, Any]]:
    return [
        {"id": passage.id, "title": passage.title, "text": passage.text, "score": score}
        | ({"wikipedia_id": passage.page} if passage.page else {})
        | dict(zip(("start_paragraph_id", "end_paragraph_id"), passage.paragraphs, strict=False))
        for passage, score in asked.passages[: asked.used]
    ]


def for_kilt(prediction: Prediction) -> dict[str, Any]:
    """A line of a submission. A passage that is from none of KILT's pages gets an id that no page has."""
    provenance = [{"wikipedia_id": f"passage:{each['id']}"} | each for each in prediction["passages"]]
    output = [{"answer": prediction["prediction"], "provenance": provenance}]
    return {
        "id": prediction.get("id", prediction["question"]),
        "input": prediction["question"],
        "output": output,
    }
