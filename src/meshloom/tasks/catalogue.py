"""The task behind each recipe."""

from collections.abc import Mapping
from typing import Any

from meshloom.tasks.classify import Classify
from meshloom.tasks.lm.task import Lm
from meshloom.tasks.pretraining.task import Pretraining
from meshloom.tasks.qa.task import Qa
from meshloom.tasks.tag import Tag
from meshloom.tasks.task import Task

TASKS: Mapping[str, type[Task[Any]]] = {
    "bert-pretrain": Pretraining,
    "classify": Classify,
    "qa": Qa,
    "tag": Tag,
    "lm": Lm,
}
