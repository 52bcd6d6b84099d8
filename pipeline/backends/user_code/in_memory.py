"""A caller's own function, which can travel to a worker even if it is a closure or a lambda."""

import sys
from collections.abc import Callable

from pipeline.errors import UsageError

Function = Callable[..., object]


class InMemory:
    def __init__(self, function: Function, prepare: Function | None = None) -> None:
        self._functions: tuple[Function, Function | None] | None = function, prepare
        self._pickled = b""
        self._path: list[str] = []  # where the caller finds its modules

    def functions(self) -> tuple[Function, Function | None]:
        """The kernel and its `prepare` step. In a worker this imports whatever they need."""
        if self._functions is None:
            import cloudpickle

            sys.path += [each for each in self._path if each not in sys.path]
            self._functions = cloudpickle.loads(self._pickled)
        assert self._functions
        return self._functions

    def __getstate__(self) -> dict[str, object]:
        import cloudpickle

        try:
            self._pickled = self._pickled or cloudpickle.dumps(self._functions)
        except Exception as error:  # each object that refuses has an error of its own
            raise UsageError(
                f"The function cannot be sent to a worker ({error}). Leave out isolate=True, or "
                "put it in a file."
            ) from error
        return {"_functions": None, "_pickled": self._pickled, "_path": self._path or sys.path}
