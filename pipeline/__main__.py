"""`python -m pipeline`. It imports nothing until it is ready for Ctrl-C."""

import os
import signal
import sys
from collections.abc import Callable

INTERRUPTED = 130


def main(program: tuple[str, ...] | None = None) -> int:
    # A KeyboardInterrupt inside an import may come out as any error, and there is nothing to save.
    _on_request_to_stop(_quit)
    from pipeline.cli.main import run

    try:
        _on_request_to_stop(signal.default_int_handler)  # what is finished gets reported
        return run(program)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    finally:
        _on_request_to_stop(_quit)


def _on_request_to_stop(handler: Callable[..., object]) -> None:
    """A scheduler's request is treated like Ctrl-C."""
    for request in signal.SIGINT, signal.SIGTERM:
        signal.signal(request, handler)


def _quit(*_: object) -> None:
    os.write(2, b"Interrupted.\n")
    os._exit(INTERRUPTED)


def command() -> int:
    """`gemm-pipeline`. Unlike `python -m`, it does not look in the working folder for us."""
    return main(("gemm-pipeline",))


if __name__ == "__main__":
    sys.exit(main())
