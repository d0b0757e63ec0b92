"""One request's use of a model. When the runner is lost, whatever was asked of it is asked of the next."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from pannier.engine.ipc import protocol
from pannier.engine.ipc.work import Facts, Job, Media, Output, Passages, Prompt, Vectors
from pannier.errors import PannierError, StalePromptError
from pannier.fleet.channel import Channel, RunnerLostError
from pannier.fleet.channels import RunnerConnection
from pannier.fleet.policy import events

type OnCount = Callable[[int], None]  # hears how many tokens passages have, before they are read


def ignore_count(_: int) -> None:
    pass


class Session:
    facts: Facts
    context_tokens: int  # the most that there was memory for when the model was loaded

    def __init__(self, request_id: int, tell: Callable[[events.Event], None]) -> None:
        self.id = request_id
        self.connection: RunnerConnection | None = None
        self._tell = tell
        self._error: PannierError | None = None
        self._decided = asyncio.Event()
        self._runners = 0

    def admit(self, connection: RunnerConnection, context_tokens: int) -> None:
        self.connection, self.facts, self.context_tokens = connection, connection.facts, context_tokens
        self._runners += 1
        self._decided.set()

    def fail(self, error: PannierError) -> None:
        self._error = error
        self._decided.set()

    async def connect(self) -> RunnerConnection:
        while not self._error:
            if self.connection and self.connection.is_open:
                return self.connection
            self._decided.clear()
            if self.connection:
                self._tell(events.Resumed(self.id))
            await self._decided.wait()
        raise self._error

    async def tokenize(
        self,
        parts: list[str | Media],
        *,
        marks: Sequence[int] = (),
        add_special: bool = True,
        most_tokens: int | None = None,
    ) -> Prompt:
        """Special tokens in the text are parsed. Marks are offsets into the text parts, joined."""
        sizes = [replace(part, data=b"") if isinstance(part, Media) else part for part in parts]
        reply = await self._ask(
            lambda id_: protocol.Tokenize(id_, sizes, list(marks), add_special, most_tokens), protocol.Tokenized
        )
        return replace(reply.prompt, media=[part for part in parts if isinstance(part, Media)])

    async def detokenize(self, tokens: list[int]) -> bytes:
        return (await self._ask(lambda id_: protocol.Detokenize(id_, tokens), protocol.Detokenized)).text

    async def embed(self, passages: Passages, on_count: OnCount = ignore_count) -> Vectors:
        return (await self._ask(lambda id_: protocol.Embed(id_, passages), protocol.Embedded, on_count)).vectors

    async def generate(
        self, job: Job, retokenize: Callable[[], Awaitable[Prompt]] | None = None
    ) -> AsyncGenerator[Output]:
        """Close the generator to cancel the answer."""
        generated: list[int] = []
        cached_tokens = None
        while True:
            connection, channel = await self.send(partial(protocol.Generate, job=job, generated=generated))
            try:
                while True:
                    output = await channel.get()
                    assert isinstance(output, Output)
                    cached_tokens = output.cached_tokens if cached_tokens is None else cached_tokens
                    generated.extend([token.id for token in output.tokens])
                    if output.cached_tokens != cached_tokens:
                        output = replace(output, cached_tokens=cached_tokens)
                    yield output
                    if output.ending:
                        return
            except RunnerLostError:
                pass
            except StalePromptError:
                prompt = await retokenize() if retokenize else job.prompt
                if prompt.tokens == job.prompt.tokens or len(prompt.tokens) + len(generated) >= job.context_tokens:
                    raise
                job = replace(job, prompt=prompt)
            finally:
                connection.cancel(channel)

    async def _ask[R: protocol.Reply](
        self, command: Callable[[int], protocol.Command], kind: type[R], on_count: OnCount = ignore_count
    ) -> R:
        while True:
            connection, channel = await self.send(command)
            try:
                with suppress(RunnerLostError):
                    while isinstance(reply := await channel.get(), protocol.Counted):
                        on_count(reply.tokens)
                    assert isinstance(reply, kind)
                    return reply
            finally:
                connection.cancel(channel)

    async def send(self, command: Callable[[int], protocol.Command]) -> tuple[RunnerConnection, Channel]:
        connection = await self.connect()
        on_progress = partial(self._tell, events.Progressed(self.id)) if self._runners > 1 else None
        return connection, connection.ask(self.id, command, on_progress)
