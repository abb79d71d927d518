"""A function in a child process that cannot outlive its parent, and whose exit the parent detects.

`multiprocessing.Process` is unsuitable: it imports the caller's `__main__` again, or forks a process that uses CUDA.
"""

import os
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any

import psutil

_EXIT_TIMEOUT_SECONDS = 10  # for the child and its descendants to exit, before they are killed
_STDERR_DESCRIPTOR = 2

ChildFunction = Callable[[SimpleQueue[Any], Callable[[Any], None]], None]


class ChildExitedError(Exception):
    """The child process has exited. The message gives its exit status or signal."""


class ChildProcess:
    """Runs the importable `function(inbox, send)`, with `environment` as its environment variables.

    `inbox` is a queue of the parent's messages, and `send` sends one to the parent. Messages are pickled.
    The child exits when the parent's end of the connection closes, so also when the parent is killed.
    """

    def __init__(self, function: ChildFunction, environment: dict[str, str]) -> None:
        self._connection, child_connection = Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            self._process = psutil.Popen(
                # The resource tracker would warn about each semaphore that it removes after `os._exit`.
                [sys.executable, "-P", "-W", "ignore:resource_tracker", "-m", __name__, str(descriptor)],
                env=environment | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=[descriptor],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR_DESCRIPTOR,  # standard output is reserved for the command's result
                start_new_session=True,  # Ctrl-C reaches only the parent, which then closes the child
            )
        self._finalizer = weakref.finalize(self, _stop_process_tree, self._process, self._connection, os.getpid())
        self.send(function)

    def send(self, message: Any) -> None:
        """Queue `message` in the child's inbox. If the child has exited, `receive` reports that."""
        with suppress(OSError):
            self._connection.send(message)

    def receive(self) -> Any:
        """Wait for the child's next message and return it. Raises ChildExitedError if there will be none."""
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            self.close()
            status = self._process.wait() or 0
            raise ChildExitedError(f"signal {-status}" if status < 0 else f"exit status {status}") from None

    def close(self) -> None:
        """End the child and its descendants, and return once they have exited. Idempotent."""
        self._finalizer()


def _stop_process_tree(process: psutil.Popen, connection: Connection, parent_pid: int) -> None:
    if os.getpid() != parent_pid:  # a fork of the parent does not own the child
        return
    processes: list[psutil.Process] = [process]
    with suppress(psutil.NoSuchProcess):
        processes += process.children(recursive=True)
    connection.close()
    _, survivors = psutil.wait_procs(processes, _EXIT_TIMEOUT_SECONDS)
    for survivor in survivors:
        with suppress(psutil.NoSuchProcess):
            survivor.kill()
    process.wait()


def _receive_until_closed(connection: Connection, inbox: SimpleQueue[Any]) -> None:
    # `os._exit`, because the main thread may be blocked, or minutes from the end of loading a model.
    try:
        while True:
            inbox.put(connection.recv())
    except (EOFError, OSError):
        os._exit(0)
    except BaseException:
        _exit_with_traceback()


def _exit_with_traceback() -> None:
    traceback.print_exc()
    os._exit(1)  # a normal exit would wait for non-daemon threads, while the parent waits for a message


def _run_child(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)  # a descendant's copy would hide this process's exit from the parent
    connection = Connection(descriptor)
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_receive_until_closed, args=(connection, inbox), daemon=True).start()
    function: ChildFunction = inbox.get()
    try:
        function(inbox, connection.send)
    except BaseException:
        _exit_with_traceback()


if __name__ == "__main__":
    _run_child(int(sys.argv[1]))
