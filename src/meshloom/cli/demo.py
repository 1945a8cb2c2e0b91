"""`meshloom demo`."""

from dataclasses import dataclass
from typing import Annotated

from tyro.conf import arg

from meshloom.cli.train import whereabouts, with_progress

_SENTENCES = (
    "If the key is not found, an [MASK] is raised.",
    "This method should [MASK] the value of the attribute.",
    "The arguments are passed [MASK] the function.",
    "For [MASK], the following code is equivalent.",
)


@dataclass(frozen=True)
class Demo:
    """Train a tokenizer and a tiny BERT on Python's own manual, over four virtual devices, offline."""

    out: Annotated[str | None, arg(metavar="DIR")] = None
    """The run directory. The default is runs/bert-pretrain-TIMESTAMP."""
    steps: int = 700
    """The length of the run."""

    def __call__(self) -> None:
        import jax

        jax.config.update("jax_platforms", "cpu")  # The mesh is virtual, whatever else the machine has.
        from meshloom.jobs.sample_records import manual
        from meshloom.recipes import bert_pretrain
        from meshloom.runs.run import Run
        from meshloom.storage.files import cache_folder, write_atomically
        from meshloom.tasks.pretraining.fill import fill_masks

        text = cache_folder(None) / "demo" / "python-manual.txt"
        write_atomically(text, "\n\n".join(manual()))
        settings = {
            "data.vocab_size": 1500,
            "task.next_sentence": False,
            "model.dropout": 0,
            "task.mask_rate": 0.25,
        }
        config = bert_pretrain(
            size="tiny",
            data=text,
            mesh="data=2,tensor=2",
            length=32,
            batch=48,
            steps=self.steps,
            set=settings,
        )
        result = with_progress(Run(config.override({"out": self.out})))
        assert result.tokenizer
        guesses = fill_masks(result.state.model, result.tokenizer, _SENTENCES, result.state.layout)
        for sentence, [(best, *others)] in zip(_SENTENCES, guesses, strict=True):
            print(f"{sentence.replace('[MASK]', f'[{best}]'):<62}or: {'  '.join(others)}")
        print(whereabouts(result))
