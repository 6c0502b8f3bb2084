"""obstore's threads don't survive a fork, and any call then hangs. So a new process makes them."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Client, Listener
from typing import Any, TypeVar

T = TypeVar("T")

_used = _inherited = False
_helper: tuple["subprocess.Popen[bytes]", str] | None = None
_lock = threading.Lock()


def _after_fork() -> None:
    global _inherited, _lock
    _inherited, _lock = _used, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def call(function: Callable[..., T], *arguments: Any) -> T:
    global _used
    _used = True
    if not _inherited:
        return function(*arguments)
    with Client(_address()) as connection:
        connection.send((function, arguments))
        result, error = connection.recv()
    if error is not None:
        raise error
    return result


def _address() -> str:
    global _helper
    with _lock:
        if _helper is None:
            command = [sys.executable, "-c", f"from {__name__} import _serve; _serve()"]
            variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
            pipe = subprocess.PIPE
            process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, env=variables, start_new_session=True
            )
            assert process.stdout is not None
            _helper = process, process.stdout.readline().decode().strip()
        return _helper[1]


def _serve() -> None:
    """Until the process that started this one ends. The socket is in a private folder."""

    def answer(connection: Any) -> None:
        with connection:
            function, arguments = connection.recv()
            try:
                connection.send((function(*arguments), None))
            except Exception as error:
                connection.send((None, error))

    def accept() -> None:
        while True:
            threading.Thread(target=answer, args=[listener.accept()], daemon=True).start()

    listener = Listener(backlog=128)
    threading.Thread(target=accept, daemon=True).start()
    print(listener.address, flush=True)
    sys.stdin.read()
