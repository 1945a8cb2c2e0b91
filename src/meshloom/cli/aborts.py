"""When a process of a job dies, JAX aborts the others. That becomes an ordinary failure here."""

import ctypes
import os
import signal
import time

GRACE_SECONDS = 3
_MESSAGE = (
    b"JAX has ended this process, for the reason above. Most often another process has died or stalled. "
    b"Start the job again to resume it.\n"
)


def _fail(_: int) -> None:
    # The run may be about to fail by itself, with more to say. But it may as well be waiting for a lock that
    # the aborting thread holds.
    time.sleep(GRACE_SECONDS)
    os.write(2, _MESSAGE)
    os._exit(1)


_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_int)(_fail)  # C holds no reference of its own.


def fail_on_abort() -> None:
    """Python's own handlers run later, on the main thread. This one runs in the thread that aborts."""
    if os.name == "posix":
        ctypes.CDLL(None).signal(signal.SIGABRT, _HANDLER)
