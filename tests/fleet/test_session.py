"""Resuming, over runners that a script plays."""

import asyncio
from types import SimpleNamespace

from pannier.engine.ipc.work import Job, Output, Prompt, Sampling, Token
from pannier.errors import RunnerError
from pannier.fleet.process import Channel
from pannier.fleet.session import Session

POISON = 666


class FragileRunner:
    """Answers with three tokens, counting on from those it is given, unless it has been sent the poison."""

    facts, context_tokens, stopped, fate = object(), 100, False, "died"

    def __init__(self):
        self.process, self.alive, self.jobs = self, True, {}

    def open(self):
        self.opened = Channel(len(self.jobs))
        return self.opened

    def close(self, channel):
        pass

    def send(self, command):
        self.jobs[self.opened] = command
        asyncio.get_running_loop().call_soon(self._step, self.opened, len(command.generated))

    def _step(self, channel, token):
        self.alive = self.alive and all(POISON not in command.job.prompt.tokens for command in self.jobs.values())
        if not self.alive:
            channel.lost = True
            channel.wake()
            return
        channel.put(Output([Token(token, b"")], "length" if token == 2 else None))
        if token < 2:
            asyncio.get_running_loop().call_soon(self._step, channel, token + 1)


def answers(tokens, admit):
    async def main():
        resident = SimpleNamespace(trial=asyncio.Lock(), runner=FragileRunner(), loads=1)

        async def answer(token):
            job = Job(Prompt([token]), Sampling(0), 100, 3)
            return [token.id async for output in Session(resident, admit).generate(job) for token in output.tokens]

        return await asyncio.gather(*map(answer, tokens), return_exceptions=True), resident.loads

    return asyncio.run(main())


async def reload(resident, session):
    await asyncio.sleep(0)
    if not resident.runner.alive:
        resident.runner, resident.loads = FragileRunner(), resident.loads + 1
    return resident.runner


def test_request_that_kills_the_runner_fails_alone():
    (first, poisoned, last), loads = answers([1, POISON, 2], reload)

    assert first == last == [0, 1, 2]
    assert isinstance(poisoned, RunnerError) and "alone" in str(poisoned)
    assert loads <= 5


def test_suspect_that_waits_for_a_runner_keeps_no_other_request_waiting():
    held = []

    async def admit(resident, session):
        held.append(resident.trial.locked())
        return await reload(resident, session)

    answers([POISON], admit)

    assert held == [False] * 4
