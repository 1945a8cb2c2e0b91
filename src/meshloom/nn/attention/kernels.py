"""The accelerators' own kernels for attention, by name."""

from collections.abc import Mapping

from meshloom.nn.attention.cudnn import cudnn_backend
from meshloom.nn.attention.spec import Backend
from meshloom.nn.attention.splash import splash_backend
from meshloom.nn.context import Kernel

__all__ = ["KERNELS", "cudnn_backend", "splash_backend"]

KERNELS: Mapping[Kernel, Backend] = {
    "cudnn": cudnn_backend(),
    "cudnn-dropout": cudnn_backend(dropout=True),
    "splash": splash_backend(),
    "interpreted": splash_backend(interpret=True),
}
