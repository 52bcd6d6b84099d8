"""Whatever goes wrong while a backend's code runs is its doing, unless it is the machine's."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.backends.base import PlanAgain
from pipeline.backends.python_file import user_traceback
from pipeline.backends.user_code.loaded_files import is_users_code
from pipeline.engine.machine import as_full_disk, machine_fault, may_be_machines
from pipeline.engine.process.activity import ActivityBoard
from pipeline.errors import BuildFailed, KernelError, MachineFault, Unsupported, WrongOutput
from pipeline.records.runs import Measurement

# Our own backends may compile on first use, which timeout_s is not meant to limit.
BUILT_IN_PLANNING_S = 600


class Retired(Exception):
    """A kernel is finished with, and may have left this process unfit to judge the others."""

    def __init__(self, record: Measurement) -> None:
        self.record = record


@contextmanager
def attempt(board: ActivityBoard, record: Measurement, step: str, limit_s: float) -> Iterator[None]:
    """Turns a failure into Retired. Only the backend's refusals pass through."""
    board.post(record.key, step, limit_s)
    try:
        yield
    except (Retired, PlanAgain, MachineFault):
        raise
    except (Unsupported, BuildFailed) as error:
        if error.__cause__ and step == "loading":  # an import may fail for want of memory
            _excuse(error.__cause__, record, step)
        raise
    except NotImplementedError as error:
        raise Unsupported(str(error) or "it raised NotImplementedError") from error
    except WrongOutput as error:
        record.stopped, record.reason = "wrong", str(error)
        raise Retired(record) from error
    except BaseException as error:
        # Ctrl-C, or a test runner's own signal, is meant for a caller whose process this is.
        is_for_caller = not (board.is_watched or isinstance(error, Exception | SystemExit))
        if is_for_caller:
            raise
        _excuse(error, record, step)
        cause = str(error) if isinstance(error, KernelError) else user_traceback(error)
        record.stopped, record.reason = "crashed", f"while {step}: {cause}"
        raise Retired(record) from error
    finally:
        board.post("", "checking outputs")


def _excuse(error: BaseException, record: Measurement, step: str) -> None:
    """Raises what is the machine's fault. A user's kernel may itself have asked for too much."""
    if full := as_full_disk(error):  # such as under a compiler's cache
        raise full from None
    if may_be_machines(error):
        frames = traceback.walk_tb(error.__traceback__)
        if not any(is_users_code(frame.f_code.co_filename) for frame, _ in frames):
            raise machine_fault(error, step) from error
        record.may_be_machines = True
