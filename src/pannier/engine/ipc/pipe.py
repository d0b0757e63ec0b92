"""The runner's end of its pipes."""

import os
import threading
from collections.abc import Iterator
from typing import BinaryIO

from pannier.engine.ipc.protocol import COMMANDS, LENGTH_BYTES, Command, Message, frame


class Pipe:
    def __init__(self, source: BinaryIO, sink: BinaryIO) -> None:
        self._source = source
        self._sink = sink
        self._writing = threading.Lock()

    def commands(self) -> Iterator[Command]:
        """Ends when the server closes the pipe, or dies."""
        while len(head := self._source.read(LENGTH_BYTES)) == LENGTH_BYTES:
            length = int.from_bytes(head)
            if len(body := self._source.read(length)) < length:
                return
            yield COMMANDS.decode(body)

    def send(self, message: Message) -> None:
        data = frame(message)
        with self._writing:
            try:
                self._sink.write(data)
                self._sink.flush()
            except OSError:
                os._exit(0)
