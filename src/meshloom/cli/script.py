"""The `meshloom` executable."""

import contextlib
import gc
import os
import sys
import traceback
from pathlib import Path

# Imports, tables and tracing make millions of objects that live on, and each collection goes through them.
_OBJECTS_PER_COLLECTION = 100_000


def script() -> int:
    if set(sys.argv[1:2]) & {"train", "resume", "eval", "predict", "generate", "index", "launch", "demo"}:
        _ask_for_huge_pages()
    return run_and_exit()


def run_and_exit() -> int:
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    from meshloom.cli.main import main

    # Gloo and other native libraries print to standard output, which is for results alone.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    _silence_late_callbacks()
    try:
        status = main()
    except Exception:
        traceback.print_exc()
        status = 1
    if status not in (0, 75):
        # Python's own exit would wait for peers, collectives and uploads that may never finish.
        sys.stdout.flush()
        os._exit(status)
    return status


def _silence_late_callbacks() -> None:
    """After a failed save, each write still under way prints a traceback about Orbax's closed event loop."""

    def is_late(error: BaseException | None) -> bool:
        return isinstance(error, RuntimeError) and str(error) == "Event loop is closed"

    uncaught = sys.excepthook
    unraisable = sys.unraisablehook
    sys.excepthook = lambda kind, error, trace: None if is_late(error) else uncaught(kind, error, trace)
    sys.unraisablehook = lambda report: None if is_late(report.exc_value) else unraisable(report)


def _ask_for_huge_pages() -> None:
    """Start again with glibc's huge pages on, where the kernel gives them only on request.

    On the CPU, XLA allocates a step's scratch memory anew each time, and faulting it in 4 kB at a time takes
    a fifth of the step. glibc reads this setting only when a process starts.
    """
    with contextlib.suppress(OSError):
        mode = Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
        if "[madvise]" in mode and "GLIBC_TUNABLES" not in os.environ:
            environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
            os.execve(sys.executable, sys.orig_argv, environment)
