"""Running a compiler, and telling a fault of the source from a fault of the machine."""

import errno
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

from pipeline.errors import BuildFailed, MachineFault
from pipeline.files import is_short_of_space
from pipeline.processes import output_within

COMPILE_TIMEOUT_S = 1800

_DISK_FULL = re.compile(
    r"(No space left on device|quota exceeded|File too large|size limit exceeded|signal 25)\b"
)
_MACHINE = re.compile(
    r"Input/output error|Read-only file system|Stale file handle|Too many open files"
    r"|Cannot allocate memory|Resource temporarily unavailable|memory exhausted|std::bad_alloc$"
    r"|(cc1\w*|LLVM ERROR|[Cc]atastrophic error|fatal *): (out of memory|Memory allocation fail)"
    r"|failed to map segment|Could not open output file|Cannot create temporary file"
    r"|(Killed|Terminated|Interrupt) signal|command: (Killed|Terminated)|signal (2|9|15)\b|^Killed$"
)
# These lines quote the source, which may say anything.
_QUOTE = re.compile(r"\s|\d+ \||.*(#error|#warning|#pragma|warning:|static.assert)")


def run_compiler(command: list[str], output: Path) -> str:
    """What it printed. Raises BuildFailed; or OSError or MachineFault, which blame no source."""
    with tempfile.TemporaryDirectory(prefix="gemm-pipeline-") as scratch:
        process = subprocess.Popen(
            [*command, "-o", str(output)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            # Its messages are read below, and its temporary files must not outlive a kill.
            env=os.environ | {"LANGUAGE": "C", "TMPDIR": scratch},
        )
        try:
            printed: str = output_within(process, COMPILE_TIMEOUT_S)
        except subprocess.TimeoutExpired as error:
            raise BuildFailed(f"the compiler did not finish in {COMPILE_TIMEOUT_S} s") from error
        if process.returncode:
            raise _failure(command[0], process.returncode, printed, [output.parent, Path(scratch)])
    return printed


def _failure(program: str, status: int, printed: str, folders: list[Path]) -> Exception:
    own_words = [line for line in printed.splitlines() if not _QUOTE.match(line)]
    if line := next(filter(_DISK_FULL.search, own_words), None):
        return OSError(errno.ENOSPC, f"The compiler could not write: {line}")
    for folder in folders:
        if status == -signal.SIGXFSZ or is_short_of_space(folder):
            return OSError(errno.ENOSPC, "The compiler could not write", str(folder.parent))
    if line := next(filter(_MACHINE.search, own_words), None):
        return MachineFault(f"The compiler could not run on this machine: {line}")
    # A shell that wraps the compiler reports its signal as 128 and more.
    if (blow := -status if status < 0 else status - 128) in (
        signal.SIGINT,
        signal.SIGKILL,
        signal.SIGTERM,
    ):
        return MachineFault(f"{program} was ended from outside ({signal.strsignal(blow)}).")
    return BuildFailed(printed.strip() or f"{program} exited with {status}")
