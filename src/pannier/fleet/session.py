"""One request's use of a model. When the runner is lost, whatever was asked of it is asked of the next."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from pannier.engine.ipc import protocol
from pannier.engine.ipc.work import Facts, Image, Job, Output, Passages, Prompt, Vectors
from pannier.errors import RunnerError
from pannier.fleet.process import Channel, Result, RunnerLostError
from pannier.fleet.resident import Resident, Runner

R = TypeVar("R", bound=protocol.Reply)

# Crashes with no result in between. A suspect is run alone, to see whether it is the cause.
_SUSPECT_AFTER = 2
_GUILTY_AFTER = 4


class Session:
    facts: Facts
    context_tokens: int  # the most that a request may use

    def __init__(self, resident: Resident, admit: Callable[[Resident, object], Awaitable[Runner]]) -> None:
        self.runner: Runner | None = None
        self._resident = resident
        self._admit = admit

    async def connect(self) -> Runner:
        if self.runner is None or not self.runner.alive:
            self.runner = await self._admit(self._resident, self)
            assert self.runner.facts
            self.facts, self.context_tokens = self.runner.facts, self.runner.context_tokens
        return self.runner

    async def tokenize(
        self, parts: list[str | Image], *, marks: Sequence[int] = (), add_special: bool = True
    ) -> Prompt:
        """Special tokens in the text are parsed. Marks are offsets into the text parts, joined."""
        sizes = [replace(part, rgb=b"") if isinstance(part, Image) else part for part in parts]
        reply = await self._ask(lambda id_: protocol.Tokenize(id_, sizes, list(marks), add_special), protocol.Tokenized)
        return replace(reply.prompt, images=[part for part in parts if isinstance(part, Image)])

    async def detokenize(self, tokens: list[int]) -> bytes:
        return (await self._ask(lambda id_: protocol.Detokenize(id_, tokens), protocol.Detokenized)).text

    async def embed(self, passages: Passages) -> Vectors:
        return (await self._ask(lambda id_: protocol.Embed(id_, passages), protocol.Embedded)).vectors

    async def generate(self, job: Job) -> AsyncGenerator[Output, None]:
        """Close the generator to cancel the answer."""
        generated: list[int] = []
        cached_tokens = None
        while True:
            runner, channel, output = await self._submit(lambda id_: protocol.Generate(id_, job, generated))
            try:
                while True:
                    assert isinstance(output, Output)
                    cached_tokens = output.cached_tokens if cached_tokens is None else cached_tokens
                    generated.extend([token.id for token in output.tokens])
                    yield (
                        output
                        if output.cached_tokens == cached_tokens
                        else replace(output, cached_tokens=cached_tokens)
                    )
                    if output.ending:
                        return
                    output = await channel.get()
            except RunnerLostError:
                pass
            finally:
                runner.process.close(channel)

    async def _ask(self, command: Callable[[int], protocol.Command], kind: type[R]) -> R:
        _, _, reply = await self._submit(command)
        assert isinstance(reply, kind)
        return reply

    async def _submit(self, command: Callable[[int], protocol.Command]) -> tuple[Runner, Channel, Result]:
        """Send a command until a runner gives its first result."""
        trial, crashes = self._resident.trial, 0
        while True:
            # Never wait for a runner with the lock held: that runner may be waiting for those who wait for the lock.
            previous, runner = self.runner, await self.connect()
            suspect = crashes >= _SUSPECT_AFTER
            if runner is not previous and not suspect:
                await asyncio.sleep(0)  # suspects that the same load woke go first
            try:
                async with trial:
                    if suspect and runner.alive:
                        return await self._try(runner, command)
                if runner.alive:
                    return await self._try(runner, command)
            except RunnerLostError:
                crashes += not runner.process.stopped
                if crashes == _GUILTY_AFTER:
                    raise RunnerError(
                        f"the model's runner {runner.process.fate} {crashes} times on this request, also when it "
                        "ran alone; change the request, and see the server's log for the cause"
                    ) from None

    @staticmethod
    async def _try(runner: Runner, make: Callable[[int], protocol.Command]) -> tuple[Runner, Channel, Result]:
        channel = runner.process.open()
        command = make(channel.id)
        if isinstance(command, protocol.Generate):
            channel.cells = len(command.job.prompt.tokens) + len(command.generated)
            channel.answering = bool(command.generated)
        runner.process.send(command)
        try:
            return runner, channel, await channel.get()
        except BaseException:
            runner.process.close(channel)
            raise
