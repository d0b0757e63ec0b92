"""Resuming, over runners that a script plays."""

import asyncio

import pytest

from pannier.engine.ipc import protocol
from pannier.engine.ipc.work import Job, Output, Prompt, Sampling, Token
from pannier.errors import StalePromptError
from pannier.fleet.channels import RunnerConnection
from pannier.fleet.session import Session


def answer(new_prompt):
    """The first runner gives a token and dies. The second takes only the prompt [2]."""

    def runner(first):
        def play(command):
            if not isinstance(command, protocol.Generate):
                return
            if first:
                connection.deliver(command.id, Output([Token(7, b"")]))
                connection.close()
            elif command.job.prompt.tokens == [2]:
                connection.deliver(command.id, Output([Token(len(command.generated), b"")], "stop"))
            else:
                connection.deliver(command.id, protocol.Refused.of(command.id, StalePromptError("stale")))

        connection = RunnerConnection(play)
        connection.facts = None
        return connection

    async def retokenize():
        return Prompt(new_prompt)

    async def main():
        session = Session(0, lambda _resumed: session.admit(runner(first=False), 10))
        session.admit(runner(first=True), 10)
        outputs = session.generate(Job(Prompt([1]), Sampling(0), 10, 5), retokenize)
        return [token.id async for output in outputs for token in output.tokens]

    return asyncio.run(main())


def test_answer_goes_on_with_a_new_prompt_when_the_next_runner_gives_images_other_cells():
    assert answer([2]) == [7, 1]


@pytest.mark.parametrize("new_prompt", [[1], [2] * 9], ids=["no other", "no room to answer"])
def test_prompt_that_cannot_be_renewed_ends_with_the_runners_reason(new_prompt):
    with pytest.raises(StalePromptError):
        answer(new_prompt)
