"""The task behind each recipe."""

from collections.abc import Mapping
from typing import Any

from meshloom.models.heads import Kind
from meshloom.tasks.classify import Classify
from meshloom.tasks.lm.task import Lm
from meshloom.tasks.pretraining.task import Pretraining
from meshloom.tasks.qa.task import Qa
from meshloom.tasks.rag.task import Rag
from meshloom.tasks.seq2seq.mixture import Seq2Seq
from meshloom.tasks.seq2seq.pairs import Translate
from meshloom.tasks.seq2seq.task import T5Pretrain
from meshloom.tasks.tag import Tag
from meshloom.tasks.task import Task

TASKS: Mapping[str, type[Task[Any]]] = {
    "bert-pretrain": Pretraining,
    "classify": Classify,
    "qa": Qa,
    "tag": Tag,
    "lm": Lm,
    "translate": Translate,
    "t5-pretrain": T5Pretrain,
    "seq2seq": Seq2Seq,
    "rag": Rag,
}


def kind_of(recipe: Any) -> Kind | None:
    """Of a recipe's head, if that is one of these recipes."""
    return TASKS[str(recipe)].kind if str(recipe) in TASKS else None
