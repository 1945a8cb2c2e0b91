"""The `meshloom` executable."""

import contextlib
import os
import sys
from pathlib import Path


def script() -> int:
    if sys.argv[1:2] in (["train"], ["demo"]):
        _ask_for_huge_pages()
    from meshloom.cli.main import main

    return main()


def _ask_for_huge_pages() -> None:
    """Start again with glibc's huge pages on, where the kernel gives them only on request.

    On the CPU, XLA allocates a step's scratch memory anew each time, and faulting it in 4 kB at a time takes
    a fifth of the step. glibc reads this setting only when a process starts.
    """
    with contextlib.suppress(OSError):
        mode = Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
        if "[madvise]" in mode and "GLIBC_TUNABLES" not in os.environ:
            os.execve(
                sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
            )
