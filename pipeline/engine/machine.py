"""Recognising the failures that come from the machine, and would not repeat on a healthy one."""

import errno
import re
import signal

from pipeline.errors import MachineFault

# From the out-of-memory killer, a scheduler, a limit or a person.
OUTSIDE_SIGNALS = (
    *(signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP),
    *(signal.SIGXCPU, signal.SIGXFSZ),
)
_ERRNOS = (errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EIO, errno.ESTALE)
_WORDS = re.compile(
    r"out.of.memory|MemoryError|bad_alloc|(cannot|can't) allocate (memory|thread)"
    r"|memory allocation.* failed|failed to map segment|can't start new thread"
    r"|(pthread_create|thread creation) failed|ECC.uncorrectable|uncorrectable ECC",
    re.IGNORECASE,
)


def speaks_of_machine(text: str) -> bool:
    return bool(_WORDS.search(text))


def may_be_machines(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno in _ERRNOS:
        return True
    return isinstance(error, MemoryError) or speaks_of_machine(str(error))


def machine_fault(error: BaseException, step: str) -> MachineFault:
    what = "ran out of memory" if isinstance(error, MemoryError) else "failed"
    return MachineFault(f"the machine {what} while {step}: {str(error) or type(error).__name__}")
