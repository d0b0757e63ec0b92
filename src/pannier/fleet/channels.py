"""The commands that requests have open with one runner, and their results."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection

from msgspec.structs import replace

from pannier.engine.ipc import protocol
from pannier.engine.ipc.work import Facts
from pannier.fleet.channel import Channel, Result, is_last

MAX_UNREAD = 2048  # results of one request; past that it is set aside until its client reads again


class RunnerConnection:
    facts: Facts  # once the runner is ready

    def __init__(self, send: Callable[[protocol.Command], None]) -> None:
        self.channels: dict[int, Channel] = {}
        self.running: Collection[int] = ()  # the channels that have a slot, by the runner's latest word
        self.is_open = True
        self._send = send
        self._ids = itertools.count()
        self._media_users: Counter[bytes] = Counter()

    def ask(
        self, request_id: int, make: Callable[[int], protocol.Command], on_progress: Callable[[], None] | None
    ) -> Channel:
        channel = Channel(next(self._ids), request_id, on_progress)
        command = make(channel.id)
        channel.command = type(command)
        self.channels[channel.id] = channel
        self._send(self._without_data(command, channel) if isinstance(command, protocol.Generate) else command)
        return channel

    def cancel(self, channel: Channel) -> None:
        if channel.id in self.channels:
            self._send(protocol.Cancel(channel.id))
            self._remove(channel)

    def deliver(self, channel_id: int, result: Result) -> None:
        if channel := self.channels.get(channel_id):
            channel.put(result)
            if is_last(result):
                self._remove(channel)
            elif len(channel.results) >= MAX_UNREAD:
                channel.lose()
                self.cancel(channel)

    def close(self) -> set[int]:
        """The runner is gone. Return the requests that it had work of."""
        channels, self.channels, self.is_open = self.channels.values(), {}, False
        for channel in channels:
            channel.lose()
        return {channel.request_id for channel in channels}

    def _without_data(self, command: protocol.Generate, channel: Channel) -> protocol.Generate:
        """Send the job's media that the runner lacks, so that requests which share one share its data too."""
        prompt = command.job.prompt
        for digest, media in {each.digest: each for each in prompt.media}.items():
            if not self._media_users[digest]:
                self._send(protocol.KeepMedia(media))
            self._media_users[digest] += 1
            channel.digests.add(digest)
        prompt = replace(prompt, media=[replace(each, data=b"") for each in prompt.media])
        return replace(command, job=replace(command.job, prompt=prompt))

    def _remove(self, channel: Channel) -> None:
        del self.channels[channel.id]
        for digest in channel.digests:
            self._media_users[digest] -= 1
            if not self._media_users[digest]:
                del self._media_users[digest]
                self._send(protocol.DropMedia(digest))
