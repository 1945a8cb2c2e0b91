"""Whether a job's attention and experts run in the accelerator's own kernels, and if they do not, why."""

import functools
import logging
from collections.abc import Iterator, Mapping

from meshloom.config.run_config import RunConfig
from meshloom.errors import require
from meshloom.jobs.kernels.trials import grouped_trial, trial
from meshloom.mesh import processes
from meshloom.mesh.param import LAYER
from meshloom.nn.attention.kernels import KERNELS
from meshloom.nn.attention.spec import Feature
from meshloom.nn.context import Kernel
from meshloom.tasks.registry import TASKS

__all__ = ["PLATFORM_KERNELS", "choose_kernel", "has_grouped_kernel", "trial"]

log = logging.getLogger(__name__)

PLATFORM_KERNELS: dict[str, Kernel] = {"gpu": "cudnn", "tpu": "splash"}
_REASONS: Mapping[Feature, str] = {
    "bias": "the kernel does not take a position bias",
    "dropout": "the kernel has no dropout (try --set model.attention_dropout=0)",
}
# The figure is from docs/accelerators.md, which has its command.
_DROPOUT_ADVICE = (
    "the kernel's dropout would depend on the layout (try --set model.attention_dropout=0, which makes "
    "BERT-large at length 512 1.7 times as fast on an H100)"
)


def choose_kernel(config: RunConfig, *, backend: str, training: bool) -> Kernel | None:
    wanted = config.execution.attention
    kernel = PLATFORM_KERNELS.get(backend)
    if wanted == "plain" or config.is_own or (kernel is None and wanted == "auto"):
        return None
    features = frozenset(config.model.attention_features(training=training))
    features |= TASKS[config.recipe].attention_features
    if kernel == "cudnn" and "dropout" in features and config.train.fused_dropout:
        kernel = "cudnn-dropout"
    # The processes must all compile the same program.
    reason = next(filter(None, processes.gather(_obstacle(config, kernel, features))), None)
    require(not reason or wanted == "auto", f"execution.attention is fused, but {reason}.")
    if reason:
        log.info("Attention is not fused, because %s.", reason)
        return None
    if kernel == "cudnn-dropout":
        log.info("cuDNN draws attention's dropout, so another layout or a resume will change this run.")
    return kernel


def has_grouped_kernel(config: RunConfig, *, backend: str) -> bool:
    if backend == "cpu" or config.is_own or not config.model.experts:
        return False
    reason = next(filter(None, processes.gather(grouped_trial(config.train.dtype))), None)
    if reason:
        log.info("The experts' products run in loops, which is far slower, because %s.", reason)
    return not reason


def _obstacle(config: RunConfig, kernel: Kernel | None, features: frozenset[Feature]) -> str | None:
    if kernel is None:
        return "JAX finds no GPU or TPU (for one, run pip install 'meshloom[cuda]' or 'meshloom[tpu]')"
    if config.train.dtype == "float32":
        return "the kernels do not compute in float32 (try --dtype bfloat16)"
    is_cudnn = kernel in ("cudnn", "cudnn-dropout")
    missing = sorted(features - KERNELS["cudnn-dropout" if is_cudnn else kernel].features)
    if missing:
        return _REASONS.get(missing[0], f"the {kernel} kernel has no {missing[0].replace('_', ' ')}")
    if is_cudnn and (config.execution.deterministic or config.train.exact):
        flag = "--exact" if config.train.exact else "--deterministic"
        return f"cuDNN's gradients vary from run to run, and {flag} is set"
    is_in_loop = config.execution.unroll is False or config.execution.layout.ways(LAYER) > 1
    if "dropout" in features and is_in_loop:
        return (
            "the kernel's dropout needs unrolled layers and no stages (try --set model.attention_dropout=0)"
        )
    if "dropout" in features and kernel == "cudnn":
        return _DROPOUT_ADVICE
    return next(filter(None, _trials(config, kernel, features)), None)


def _trials(config: RunConfig, kernel: Kernel, features: frozenset[Feature]) -> Iterator[str | None]:
    """One for each kind of attention that the model has."""
    model = config.model
    attempt = functools.partial(
        trial, kernel, head=model.head_size, group_size=model.group_size, dtype=config.train.dtype
    )
    for causal in {"encoder": [False], "decoder": [True], "encoder-decoder": [False, True]}[model.structure]:
        yield attempt(causal=causal, features=features)
        if "window" in features:  # Some layers may have none, and none has in a short row.
            yield attempt(causal=causal, features=features - {"window"})
    if model.structure == "encoder-decoder":
        yield attempt(causal=False, features=features - {"bias"}, cross=True)
