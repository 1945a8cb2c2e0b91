"""From queries and documents to lists of texts to train on, and to texts to embed."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from meshloom.data.table import Table
from meshloom.errors import require, unknown
from meshloom.models.config import Head
from meshloom.pretrained.kept_files import KeptFiles
from meshloom.pretrained.sentence.config import PROMPT_NAMES, Role, named_prompts, with_sentence_files
from meshloom.readers.rows import Column, Row
from meshloom.storage.cache import Entry
from meshloom.storage.checksums import fingerprint
from meshloom.tasks.embed.config import EmbedConfig
from meshloom.tasks.embed.texts import Judgements, TextEncoder, TextWriter
from meshloom.tasks.features import Dataset, Mode, Records
from meshloom.tasks.search.beir import Qrels, is_qrels
from meshloom.tasks.search.features import SearchFeatures
from meshloom.tasks.search.lists import Groups, ListBatch, Lists, blank_list_row
from meshloom.tasks.search.mining import with_mined
from meshloom.tasks.search.records import TITLE
from meshloom.tasks.shared.preview import SpanLabel
from meshloom.tasks.shared.sequences import Sequences, write_sequences
from meshloom.tokenization.tokenizer import Tokenizer

_SAMPLE = 101


@dataclass(frozen=True, kw_only=True)
class HeldOutTexts(Dataset):
    """Its examples are single texts. It has `references` if it is of scored pairs."""

    judgements: Judgements


class EmbedFeatures(SearchFeatures[EmbedConfig]):
    usual_parts = 2

    def columns(self, row: Row) -> Sequence[Column] | None:
        if is_qrels(row):
            return None
        paired = self.find_columns(row)
        return paired.all if row.has(paired.query) and row.has(paired.document) else self._text_columns(row)

    def starting_from(self, files: KeptFiles) -> Self:
        require(
            self._longest <= self.model.max_length,
            f"A text may have {self._longest} tokens, but the model has {self.model.max_length} positions. "
            "Lower task.query_length and task.document_length.",
        )
        own = with_sentence_files(files, self.config, embed=self.model.embed, length=self.data.length)
        return replace(self, kept_files=own)

    def resolve(self, records: Records, tokenizer: Tokenizer, head: Head | None) -> Self:
        assert isinstance(records, Table)
        self.config.require_trainable(embed=self.model.embed)
        return super().resolve(records, tokenizer, head)

    def for_training(self, records: Records) -> Self:
        assert isinstance(records, Table)
        config = self.config
        if config.loss == "auto":
            config = replace(config, loss="cosent" if self._has_scores(records) else "in_batch")
        require(config.prompt_name is None, "task.prompt_name is for `predict`. Set task.query_prompt.")
        if config.loss == "cosent":
            require(
                self._has_scores(records),
                f"{records[0].location}: the loss cosent needs pairs whose scores differ. Name their column "
                "with --set data.label_field=NAME, or leave task.loss out.",
            )
            require(not config.index, "Scored pairs take no negatives. Add --set task.loss=in_batch.")
        return self.with_config(config)

    def dataset(self, records: Records, tokenizer: Tokenizer, mode: Mode) -> Dataset:
        assert isinstance(records, Table)
        if mode == "predict":
            return self._to_embed(records, tokenizer)
        is_scored = self._is_scored(records, mode)
        qrels = records if mode == "eval" and isinstance(records, Qrels) else None
        retriever = None if is_scored or qrels else self.retriever

        def write(entry: Entry, table: Table, tokenizer: Tokenizer, mode: Mode, notes: Counter[str]) -> None:
            encoder = TextEncoder(self.config, tokenizer, notes, length=self.data.length)
            writer = TextWriter(entry, encoder, symmetric=is_scored, by_id=qrels is not None)
            found = self.records(table, notes)
            if retriever and mode == "train":
                found = with_mined(found, retriever, self.config, notes, for_each_record=True)
            elif retriever:  # All that it finds compete, where the held-out documents alone would be few.
                everything = replace(self.config, margin=None, mined=self.config.candidates)
                found = with_mined(found, retriever, everything, Counter())
            examples = writer.records(found)
            if qrels:
                examples = itertools.chain(examples, writer.corpus(qrels.corpus()))
            write_sequences(entry, examples, label_dtype=np.float32)
            writer.finish()

        entry, notes = self.tokenised(
            records, tokenizer, mode, write, key=retriever and retriever.fingerprint
        )
        texts = Sequences(entry, length=self._longest)
        judgements = Judgements.read(entry)
        require(len(texts), f"{records[0].location}: every record is left out. Check the columns.")
        if not is_scored:
            require(
                (judgements.labels > 0).any(),
                f"{records[0].location}: no document here is relevant. Give those a label above 0.",
            )
        hashed = fingerprint(texts.fingerprint, entry.facts["judgements"])
        origin = self.described(records)
        if mode == "eval":
            return _held_out(texts, judgements, hashed, origin, notes, is_scored=is_scored)
        if is_scored:
            return Dataset(
                _scored_pairs(texts, judgements),
                hashed,
                f"{len(judgements.labels):,} scored pairs{origin}",
                notes=notes,
            )
        lists = _contrasted(texts, judgements, notes, most_negatives=self.config.negatives)
        negatives = f" with up to {lists.most_parts - 2:,} hard negatives" * (lists.most_parts > 2)
        return Dataset(lists, hashed, f"{len(lists):,} pairs{negatives}{origin}", notes=notes)

    def blank_row(self) -> ListBatch:
        return blank_list_row(self.data.length)

    def shown_labels(self, row: ListBatch, tokenizer: Tokenizer) -> Mapping[int, str]:
        place = int(row.places[0])
        if place == 0:
            return {}
        label = "positive" if place == 1 else "negative"
        shown = SpanLabel(f"{row.labels[0]:g}" if self.config.loss == "cosent" else label)
        return dict.fromkeys(range(len(row.token_ids())), shown)

    @property
    def _longest(self) -> int:
        return max(self.data.length, self.config.query_length or 0, self.config.document_length or 0)

    def _is_scored(self, table: Table, mode: Mode) -> bool:
        """Whether its pairs are compared by their scores, and not ranked."""
        if self.config.loss != "in_batch":
            return self._has_scores(table)
        return mode == "eval" and self._has_scores(table) and not set(self.labels(table)) <= {0, 1}

    def _has_scores(self, table: Table) -> bool:
        """Whether its rows are pairs with a number each, and those differ."""
        if isinstance(table, Qrels):
            return False
        sample = [each.is_judgement for each in itertools.islice(self.records(table, Counter()), _SAMPLE)]
        if 2 * sum(sample) <= len(sample):
            return False
        return any(a != b for a, b in itertools.pairwise(self.labels(table)))

    def _to_embed(self, table: Table, tokenizer: Tokenizer) -> Dataset:
        notes = Counter[str]()
        role, prompt = self._chosen_prompt()
        encoder = TextEncoder(self.config, tokenizer, notes, length=self.data.length)
        texts = list(map(self._text, table))
        notes["with an empty text"] += sum(not text.strip() for text in texts)
        inputs = encoder(texts, role, prompt=prompt)
        examples = Sequences.of((encoder.example(each, role) for each in inputs), length=self._longest)
        names = " and ".join(repr(table[0].find(column)) for column in self._text_columns(table[0]))
        return Dataset(examples, "", f"{len(texts):,} texts from {names}", records=texts, notes=notes)

    def _text(self, row: Row) -> str:
        parts = [row.text(column) for column in self._text_columns(row)]
        return parts[0] if len(parts) == 1 else " ".join(parts).strip()

    def _text_columns(self, row: Row) -> list[Column]:
        """As in an index, a title goes before its text. Of a pair, the first is taken."""
        usual = self.data.text_column()
        query = self.find_columns(row).query
        column = next((each for each in (usual, query, usual._replace(named=None)) if row.has(each)), usual)
        if len(row.columns) == 1:
            column = usual._replace(named="1")
        has_title = row.has(TITLE) and row.find(TITLE) != row.find(column) and not row.has(query)
        return [TITLE, column] if has_title else [column]

    def _chosen_prompt(self) -> tuple[Role | None, str]:
        name = self.config.prompt_name
        if name in (None, *PROMPT_NAMES):
            role: Any = name
            return role, self.config.prompt_for(role)
        prompts = named_prompts(self.kept_files)
        if name not in prompts:
            raise unknown("prompt", str(name), prompts)
        return None, prompts[str(name)]


def _held_out(
    texts: Sequences,
    judgements: Judgements,
    hashed: str,
    origin: str,
    notes: Counter[str],
    *,
    is_scored: bool,
) -> HeldOutTexts:
    if is_scored:
        summary = f"{len(judgements.labels):,} scored pairs{origin}"
        return HeldOutTexts(
            texts, hashed, summary, references=judgements.labels.tolist(), notes=notes, judgements=judgements
        )
    queries = len(np.unique(judgements.queries))
    documents = len(judgements.corpus) or len(np.unique(judgements.documents))
    answered = len(np.unique(judgements.queries[judgements.labels > 0]))
    notes["queries with nothing relevant, which score 0"] += queries - answered
    summary = f"{queries:,} queries and {documents:,} documents{origin}"
    return HeldOutTexts(texts, hashed, summary, notes=notes, judgements=judgements)


def _scored_pairs(texts: Sequences, judgements: Judgements) -> Lists:
    nothing = np.zeros(0, np.int64)
    return Lists(
        texts,
        fixed=_pairs(judgements.queries, judgements.documents),
        negatives=Groups(nothing, nothing, count=1),
        pools=np.zeros_like(judgements.queries),
        most_negatives=0,
        labels=judgements.labels,
    )


def _contrasted(
    texts: Sequences, judgements: Judgements, notes: Counter[str], *, most_negatives: int
) -> Lists:
    """An example for each positive."""
    queries, documents, labels, pools, *_ = judgements
    names, pools = np.unique(pools, return_inverse=True)
    is_positive = labels > 0
    negatives = Groups(pools[~is_positive], documents[~is_positive], count=len(names))
    notes["negatives left out, as their query has no positive"] += int(
        (~np.isin(pools, pools[is_positive])).sum()
    )
    too_many = int((negatives.sizes[pools[is_positive]] > most_negatives).sum())
    notes[f"with more negatives, of which each epoch draws {most_negatives}"] += too_many
    pairs = np.stack([queries, documents], axis=1)[is_positive]
    # Neither another of a query's positives nor the query itself is ever its negative.
    related = np.unique(np.concatenate([pairs, pairs[:, [0, 0]]]), axis=0)
    return Lists(
        texts,
        fixed=_pairs(*pairs.T),
        negatives=negatives,
        pools=pools[is_positive],
        most_negatives=most_negatives,
        related=Groups(*related.T, count=len(texts)),
    )


def _pairs(first: np.ndarray, second: np.ndarray) -> Groups:
    return Groups(np.tile(np.arange(len(first)), 2), np.concatenate([first, second]), count=len(first))
