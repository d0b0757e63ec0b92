"""The runner's end of its pipes."""

import os
import queue
import threading
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

from pannier.engine.ipc.protocol import (
    COMMANDS,
    LENGTH_BYTES,
    Assembly,
    Command,
    Delivered,
    Message,
    Piece,
    frame,
    pieces,
)


class Delivery(NamedTuple):
    snapshot_id: str
    state: memoryview  # empty if the snapshot is gone


class Pipe:
    def __init__(self, source: BinaryIO, sink: BinaryIO) -> None:
        self._source = source
        self._sink = sink
        self._writing = threading.Lock()
        self._later: queue.Queue[tuple[Sequence[bytes | memoryview], Message]] = queue.Queue(maxsize=2)
        threading.Thread(target=self._send_in_turn, daemon=True).start()

    def commands(self) -> Iterator[Command | Delivery]:
        """Ends when the server closes the pipe, or dies."""
        arriving = Assembly()
        while len(head := self._source.read(LENGTH_BYTES)) == LENGTH_BYTES:
            length = int.from_bytes(head)
            if len(body := self._source.read(length)) < length:
                return
            match command := COMMANDS.decode(body):
                case Piece():
                    arriving.add(command)
                case Delivered(snapshot_id):
                    yield Delivery(snapshot_id, arriving.take())
                case _:
                    yield command

    def send(self, message: Message) -> None:
        data = frame(message)
        with self._writing:
            try:
                self._sink.write(data)
                self._sink.flush()
            except OSError:
                os._exit(0)

    def send_later(self, parts: Sequence[bytes | memoryview], closing: Message) -> None:
        """Send large data in pieces, then a message, in order and from another thread."""
        self._later.put((parts, closing))

    def flush(self) -> None:
        self._later.join()

    def _send_in_turn(self) -> None:
        while True:
            self._send_whole(*self._later.get())
            self._later.task_done()

    def _send_whole(self, parts: Sequence[bytes | memoryview], closing: Message) -> None:
        for piece in pieces(parts):
            self.send(piece)
        self.send(closing)
