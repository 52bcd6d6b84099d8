"""Recognising the failures that come from the machine, and would not repeat on a healthy one."""

import errno
import re
import signal
import tempfile
from subprocess import CalledProcessError

from pipeline.errors import MachineFault
from pipeline.files import is_disk_full, is_short_of_space

# From the out-of-memory killer, a scheduler, a limit or a person.
OUTSIDE_SIGNALS = (
    *(signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP),
    *(signal.SIGXCPU, signal.SIGXFSZ),
)
_ERRNOS = (errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EIO, errno.ESTALE)
_WORDS = re.compile(
    r"out.of.memory|MemoryError|bad_alloc|(cannot|can't) allocate (memory|thread)"
    r"|memory allocation.* failed|failed to map segment|can't start new thread"
    r"|(pthread_create|thread creation) failed|ECC.uncorrectable|uncorrectable ECC"
    r"|pickle data was truncated|Ran out of input|file too short",  # a cache that was cut off
    re.IGNORECASE,
)


def speaks_of_machine(text: str) -> bool:
    return bool(_WORDS.search(text))


def as_full_disk(error: BaseException) -> OSError | None:
    """Also where a compiler that a kernel called said so, or a library wrapped the error."""
    if isinstance(error, OSError) and is_disk_full(error):
        return error
    printed = (error.output, error.stderr) if isinstance(error, CalledProcessError) else ()
    told = f"{error} {error.__cause__} {printed}"
    found = re.search("No space left on device|Disk quota exceeded", told)
    return OSError(errno.ENOSPC, found[0]) if found else None


def may_be_machines(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno in _ERRNOS:
        return True
    if isinstance(error, CalledProcessError):  # its own words may be lost, so look for ourselves
        return -error.returncode in OUTSIDE_SIGNALS or is_short_of_space(tempfile.gettempdir())
    return isinstance(error, MemoryError) or speaks_of_machine(str(error))


def machine_fault(error: BaseException, step: str) -> MachineFault:
    what = "ran out of memory" if isinstance(error, MemoryError) else "failed"
    return MachineFault(f"the machine {what} while {step}: {str(error) or type(error).__name__}")
