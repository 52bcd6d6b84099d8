"""Loading a user's Python kernel."""

import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from pipeline.backends.user_code.loaded_files import watcher
from pipeline.errors import BuildFailed
from pipeline.identity import short_hash


def load_python_file(path: Path) -> ModuleType:
    """Inside the kernel's Scope, which lets it import its neighbours."""
    files = watcher()
    # A name of its own, so that a file called numpy.py or two called gemm.py hide nothing.
    spec = importlib.util.spec_from_file_location(f"kernel_{short_hash(str(path))}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        # Not through the loader, whose bytecode cache misses an edit made within the same second.
        exec(compile(files.read_source(str(path)), path, "exec"), module.__dict__)
    except (Exception, SystemExit) as error:
        raise BuildFailed(user_traceback(error)) from error
    return module


def user_traceback(error: BaseException) -> str:
    """The error with the frames of the kernel's own code, and none of ours."""
    summary = traceback.TracebackException.from_exception(error)
    ours = str(Path(__file__).parents[1])
    frames = [frame for frame in summary.stack if not frame.filename.startswith(ours + "/")]
    return "".join([*summary.format_exception_only(), *traceback.format_list(frames[-4:])]).strip()
