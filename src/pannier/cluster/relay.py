"""A node's end of a lease: passes the front's commands to whichever runner has the model, and the results back.

It resumes nothing. The front has the tokens, so it repairs a lost runner just as it does a lost node.
"""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from pannier.cluster import messages
from pannier.engine.ipc import protocol
from pannier.engine.ipc.work import Media
from pannier.fleet.channel import Result, RunnerLostError, is_last
from pannier.fleet.session import Session
from pannier.fleet.tasks import explained

type _Question = protocol.Generate | protocol.Tokenize | protocol.Detokenize | protocol.Embed


class Relay:
    def __init__(self, lease: int, session: Session, report: Callable[[messages.Report], None]) -> None:
        self.session = session
        self._lease, self._report = lease, report
        self._media: dict[bytes, Media] = {}
        self._channels: dict[int, asyncio.Task[None]] = {}

    def take(self, command: protocol.Command) -> None:
        match command:
            case protocol.KeepMedia(media):
                self._media[media.digest] = media
            case protocol.DropMedia(digest):
                del self._media[digest]
            case protocol.Cancel(channel_id) if task := self._channels.get(channel_id):
                task.cancel()
            case protocol.Generate(job=job):
                prompt = replace(job.prompt, media=[self._media[each.digest] for each in job.prompt.media])
                self._start(replace(command, job=replace(job, prompt=prompt)))
            case protocol.Tokenize() | protocol.Detokenize() | protocol.Embed():
                self._start(command)

    async def close(self) -> None:
        for task in self._channels.values():
            task.cancel()
        await asyncio.gather(*self._channels.values(), return_exceptions=True)

    def _start(self, question: _Question) -> None:
        task = self._channels[question.id] = asyncio.create_task(self._relay(question))
        task.add_done_callback(lambda _: self._channels.pop(question.id))

    async def _relay(self, question: _Question) -> None:
        def report(result: Result | None) -> None:
            self._report(messages.Result(self._lease, question.id, result))

        try:
            connection, channel = await self.session.send(lambda own_id: replace(question, id=own_id))
            try:
                while not is_last(result := await channel.get()):
                    report(result)
                report(result)
            finally:
                connection.cancel(channel)
        except RunnerLostError:
            report(None)
        except Exception as error:
            report(protocol.Refused.of(question.id, explained(error)))
