"""The only process that opens a GPU or loads a kernel. It calls what the supervisor sends."""

import ctypes
import os
import resource
import signal
import sys
import traceback
from multiprocessing.connection import Connection

from pipeline.engine.machine import machine_fault, may_be_machines
from pipeline.engine.process.activity import ActivityBoard
from pipeline.engine.session import Session
from pipeline.errors import UsageError

PR_SET_PDEATHSIG = 1


class WorkerFailed(Exception):
    """The worker met an error that no kernel can be blamed for."""


def die_with_parent(parent: int) -> None:
    """Even a parent that is killed outright leaves no worker holding the GPU."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit()


def serve(connection: Connection, board: ActivityBoard) -> None:
    session = Session(connection.recv(), board)
    reply: tuple[object, Exception | None]
    while True:
        function, arguments = connection.recv()
        try:
            reply = function(session, *arguments), None
        except Exception as error:
            reply = None, _for_supervisor(error, board.read().step)
        sys.stdout.flush()
        connection.send(reply)


def _for_supervisor(error: Exception, step: str) -> Exception:
    if not isinstance(error, UsageError) and may_be_machines(error):
        return machine_fault(error, step)
    if isinstance(error, UsageError | OSError):
        return error
    return WorkerFailed(traceback.format_exc(limit=-3))


def main() -> None:
    parent, socket, board = map(int, sys.argv[1:])
    die_with_parent(parent)
    # A scheduler sends these to every process of a job, and no kernel should be blamed for them.
    for request in signal.SIGINT, signal.SIGTERM:
        signal.signal(request, lambda *_: None)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # A process that a kernel starts must not keep the line open after we have died.
    os.set_inheritable(socket, False)
    serve(Connection(socket), ActivityBoard(board))
