"""A proxy calls the methods of an object that another process owns, in order and without awaiting.

A method that is declared to return None is only sent. For any other, the caller blocks until the
owner has answered, so proxies are for what happens once in a call, and never for a frame.
"""

import inspect
import os
import pickle
import socket
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar, cast

import structlog

from duplex.ipc.streams import LENGTH_BYTES, Stream, pack

T = TypeVar("T")

_ANSWER_S = 30


class Link:
    """A `Link` is the calling end of a socket. Its process exits if the owner fails to answer."""

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.settimeout(_ANSWER_S)
        self._answers = self._socket.makefile("rb")
        self._lock = threading.Lock()  # the recorder's thread counts its failures

    def proxy(self, kind: type[T]) -> T:
        """Return a stand-in for the owner's object of this class. It has only the methods."""
        methods = {
            name: staticmethod(self._stub(kind.__name__, name, method))
            for name, method in inspect.getmembers(kind, inspect.isfunction)
            if not name.startswith("_")
        }
        return cast(T, type(kind.__name__, (), methods)())

    def _stub(self, kind: str, name: str, method: Callable[..., object]) -> Callable[..., Any]:
        is_answered = inspect.signature(method).return_annotation is not None

        def call(*arguments: object) -> Any:
            try:
                with self._lock:
                    self._socket.sendall(pack((kind, name, arguments, is_answered)))
                    if not is_answered:
                        return None
                    size = int.from_bytes(self._answers.read(LENGTH_BYTES))
                    result = pickle.loads(self._answers.read(size))
            except (OSError, EOFError) as error:
                structlog.get_logger().error("the supervisor is out of reach", cause=repr(error))
                os._exit(1)
            if isinstance(result, Exception):
                raise result
            return result

        return call


async def answer_proxies(stream: Stream, objects: Iterable[object]) -> None:
    """Serve the calls of a `Link` until its process has gone."""
    by_kind = {type(each).__name__: each for each in objects}
    with suppress(OSError):
        while True:
            kind, name, arguments, is_answered = await stream.receive()
            try:
                result = getattr(by_kind[kind], name)(*arguments)
            except Exception as error:
                result = error
                if not is_answered:
                    structlog.get_logger().exception("a proxy's call failed", method=name)
            if is_answered:
                await stream.send(result)
