"""Follows one answer from the engine's first output to its last, and accounts for it."""

import asyncio
from time import perf_counter_ns

from pannier.chat.answer import Answer
from pannier.chat.caller import Tally
from pannier.chat.intake import Accepted
from pannier.chat.output.parser import Parser
from pannier.chat.prompting import Built
from pannier.chat.request import Completion, Delta, Done, ToolCall, Usage
from pannier.engine.ipc.work import Ending, Output
from pannier.engine.schedule.cells import text_only
from pannier.errors import RunnerError
from pannier.fleet.session import Session
from pannier.options import Options


class Generation:
    def __init__(self, accepted: Accepted, options: Options, built: Built) -> None:
        request = accepted.request
        tools = () if request.tool_choice.mode == "none" else request.tools
        parser = Parser(accepted.format, tools, built.answer_start, structured=request.schema is not None)
        asked = request.options.get("stop")
        client_stops = () if asked is None else options.stop
        self._answer = Answer(parser, accepted.model_stops if asked is None or client_stops else (), client_stops)
        self._checks = built.constraint.checks
        self._document: list[str] = []
        self._prompt = built.prompt.tokens
        self._returns_context = isinstance(request.input, Completion) and not request.input.raw
        self.tally = Tally(len(self._prompt))
        self._drafted = self._accepted = 0
        self._began_ns, self._first_output_ns = perf_counter_ns(), 0
        self.ended: Ending | None = None

    def take(self, output: Output) -> list[Delta]:
        self._first_output_ns = self._first_output_ns or perf_counter_ns()
        self.tally.cached_tokens = output.cached_tokens
        self._drafted += output.drafted_tokens
        self._accepted += output.accepted_tokens
        answer, deltas = self._answer, []
        for token in output.tokens:
            deltas += answer.add(token)
            if answer.stop_string is not None:
                break
        self.tally.output_tokens = len(answer.tokens)
        if output.ending or answer.stop_string is not None:
            deltas += answer.finish()
            self.ended = output.ending if answer.stop_string is None else "stop"
        if self._checks.document is not None:
            self._document += (delta.content for delta in deltas)
        return deltas

    async def check(self, call: ToolCall) -> None:
        """Comes before the call is sent: a client may act on it without waiting for the end of the stream."""
        if call.name in self._checks.arguments:
            await asyncio.to_thread(self._checks.check_call, call)

    async def done(self, session: Session) -> Done:
        if not self.ended:
            raise RunnerError("the model stopped without ending its answer; try again")
        if self.ended == "stop" and self._answer.stop_string is None and (document := "".join(self._document)):
            await asyncio.to_thread(self._checks.check_document, document)
        usage = Usage(
            prompt_tokens=len(self._prompt),
            cached_tokens=self.tally.cached_tokens,
            output_tokens=len(self._answer.tokens),
            thinking_tokens=self._answer.thinking_tokens,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
            prompt_ns=self._first_output_ns - self._began_ns,
            output_ns=perf_counter_ns() - self._first_output_ns,
        )
        context = await self._context(session) if self._returns_context else ()
        return Done(self.ended, usage, self._answer.stop_string, context=context)

    async def _context(self, session: Session) -> tuple[int, ...]:
        """The ids of the text so far. Images and audio have none."""
        if self._answer.stop_string is None:
            written = [token.id for token in self._answer.tokens]
        else:  # the stop string may have begun inside a token
            written = (await session.tokenize([self._answer.text()], add_special=False)).tokens
        return (*text_only(self._prompt), *written)
