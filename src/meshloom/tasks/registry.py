"""The list of tasks."""

from collections.abc import Mapping

from meshloom.tasks.chat.task import CHAT
from meshloom.tasks.classify.task import CLASSIFY
from meshloom.tasks.dpo.task import DPO
from meshloom.tasks.embed.task import EMBED
from meshloom.tasks.lm.task import LM
from meshloom.tasks.pretraining.fill_mask import FILL_MASK
from meshloom.tasks.pretraining.task import BERT_PRETRAIN
from meshloom.tasks.qa.task import QA
from meshloom.tasks.rag.task import RAG
from meshloom.tasks.rerank.task import RERANK
from meshloom.tasks.seq2seq.mixture import SEQ2SEQ
from meshloom.tasks.seq2seq.pairs import TRANSLATE
from meshloom.tasks.seq2seq.task import T5_PRETRAIN
from meshloom.tasks.tag.task import TAG
from meshloom.tasks.task import Task

TASKS: Mapping[str, Task] = {
    task.name: task
    for task in (
        BERT_PRETRAIN,
        CLASSIFY,
        QA,
        TAG,
        LM,
        CHAT,
        DPO,
        TRANSLATE,
        T5_PRETRAIN,
        SEQ2SEQ,
        RAG,
        EMBED,
        RERANK,
        FILL_MASK,
    )
}
