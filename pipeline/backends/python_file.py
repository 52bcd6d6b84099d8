"""Loading a user's Python kernel."""

import importlib.util
import sys
import traceback
from pathlib import Path

from pipeline.backends.base import declared_precision
from pipeline.backends.python_function import PythonBackend
from pipeline.backends.views import Wrap
from pipeline.errors import BuildFailed
from pipeline.identity import short_hash


def load_python_file(path: Path, function: str, wrap: Wrap) -> PythonBackend:
    # A name of its own, so that a file called numpy.py or two called gemm.py hide nothing.
    spec = importlib.util.spec_from_file_location(f"kernel_{short_hash(str(path))}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    known = set(sys.modules)
    sys.path.insert(0, str(path.parent))
    try:
        # Not through the loader, whose bytecode cache misses an edit made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    except (Exception, SystemExit) as error:
        raise BuildFailed(user_traceback(error)) from error
    finally:
        sys.path.append(sys.path.pop(sys.path.index(str(path.parent))))
        _forget_neighbours(path.parent, known)
    if not callable(getattr(module, function, None)):
        raise BuildFailed(f"{path.name} defines no function {function}(a, b, d)")
    declared = getattr(module, "PRECISION", "")
    if isinstance(declared, dict):
        declared = " ".join(f"{name}={bits}" for name, bits in declared.items())
    return PythonBackend(
        getattr(module, function),
        wrap,
        names=[str(name) for name in getattr(module, "VARIANTS", ())],
        precision=declared_precision(str(declared)),
    )


def _forget_neighbours(folder: Path, known: set[str]) -> None:
    """old/gemm.py and new/gemm.py must each import the `tiles.py` that lies beside it."""
    for name in set(sys.modules) - known:
        if getattr(sys.modules[name], "__file__", None) == str(folder / f"{name}.py"):
            del sys.modules[name]


def user_traceback(error: BaseException) -> str:
    """The error with the frames of the kernel's own code, and none of ours."""
    summary = traceback.TracebackException.from_exception(error)
    ours = str(Path(__file__).parents[1])
    frames = [frame for frame in summary.stack if not frame.filename.startswith(ours + "/")]
    return "".join([*summary.format_exception_only(), *traceback.format_list(frames[-4:])]).strip()
