"""Builds the prompt of an accepted request for a loaded model, within the request's context."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from pannier.chat import budget, conversation, overflow, rendering
from pannier.chat.intake import Accepted
from pannier.chat.output.grammar import Constraint, constrain, needs_grammar
from pannier.chat.rendering import Rendered
from pannier.chat.request import Completion, Message
from pannier.chat.templates.choosing import go_template
from pannier.engine.ipc.work import Media, Prompt
from pannier.errors import InvalidRequestError, PromptTooLongError
from pannier.fleet.session import Session

# A text that is longer than both of these allow is refused unread: tokenizing it could take minutes.
_ALWAYS_READ_CHARS = 4_000_000
_MAX_CHARS_PER_TOKEN = 128


class Built(Struct, frozen=True):
    prompt: Prompt
    text: str
    answer_start: str  # the prompt up to where the answer starts; its end says whether thinking is open
    constraint: Constraint
    dropped_messages: int


class Prompter:
    def __init__(self, accepted: Accepted, media: Sequence[Media], session: Session, context_tokens: int) -> None:
        self._accepted, self._request = accepted, accepted.request
        self._media = media
        self._session = session
        self._context_tokens = context_tokens

    async def whole(self) -> Built:
        """The prompt, whether or not it fits."""
        return await self._build(self._accepted.conversation.messages, to_fit=False)

    async def fitted(self, num_predict: int) -> Built:
        """The prompt, less the oldest turns of a chat that allows it."""
        may_cut = self._request.truncate and not isinstance(self._request.input, Completion)
        built = await (self._shortened(num_predict) if may_cut else self._build(self._accepted.conversation.messages))
        if len(built.prompt.tokens) >= self._context_tokens:
            raise self._too_long(f"{len(built.prompt.tokens)} tokens")
        return built

    async def again(self, num_predict: int) -> Prompt:
        """For a new runner that gives images another number of tokens."""
        return (await self.fitted(num_predict)).prompt

    async def _shortened(self, num_predict: int) -> Built:
        messages, context = self._accepted.conversation.messages, self._context_tokens
        cuts = overflow.cuts(messages)
        if not cuts:
            return await self._build(messages)
        low = overflow.probably_too_long(messages, cuts, context)
        if low is None or await self._fits(context, cuts[low]):
            low = 0
            with suppress(PromptTooLongError):
                built = await self._build(messages)
                if not overflow.is_crowded(len(built.prompt.tokens), context, num_predict):
                    return built
        fits = partial(self._fits, context - overflow.room_for_answer(context, num_predict))
        return await self._build(overflow.kept(messages, await overflow.choose_cut(cuts, fits, low)))

    async def _fits(self, most_tokens: int, cut: int) -> bool:
        with suppress(PromptTooLongError):
            built = await self._build(overflow.kept(self._accepted.conversation.messages, cut), with_marks=False)
            return len(built.prompt.tokens) <= most_tokens
        return False

    async def _build(self, messages: tuple[Message, ...], with_marks: bool = True, to_fit: bool = True) -> Built:
        size = conversation.size(messages, self._request.tools)
        if size > max(_ALWAYS_READ_CHARS, _MAX_CHARS_PER_TOKEN * self._context_tokens):
            raise self._too_long(f"about {size} characters")
        rendered = await self._after_context(await budget.run(partial(self._render, messages, with_marks), size))
        constraint = await self._constraint(rendered)
        answer_start, thought = rendered.text + constraint.opening, self._open_thought(messages[-1])
        if thought and (tags := self._accepted.format.thinking) and not tags.is_open(answer_start):
            answer_start += tags.open
        rendered = replace(rendered, text=answer_start + thought)
        parts, marks = rendering.parts(rendered, self._media)
        try:
            prompt = await self._session.tokenize(
                parts, marks=marks, most_tokens=self._context_tokens if to_fit else None
            )
        except PromptTooLongError as amount:
            raise self._too_long(str(amount)) from None
        if not prompt.tokens:
            raise InvalidRequestError("the prompt is empty once rendered; check the model's template")
        dropped = len(self._accepted.conversation.messages) - len(messages)
        return Built(prompt, rendered.text, answer_start, constraint, dropped)

    def _render(self, messages: tuple[Message, ...], with_marks: bool) -> Rendered:
        given, source, facts = self._request.input, self._accepted.source, self._session.facts
        if isinstance(given, Completion) and given.suffix:
            return Rendered(self._infill(given))
        if not source:
            return Rendered(messages[0].content)
        chat = replace(self._accepted.conversation, messages=messages)
        whole = self._request.schema is not None  # a grammar starts at the start of a document
        with_marks = with_marks and not facts.can_rewind
        rendered = rendering.render(source.load(facts), chat, with_marks=with_marks, may_continue=not whole)
        if self._media:
            rendering.check_media_shown(messages, rendered.text)
        return rendered

    def _infill(self, given: Completion) -> str:
        if self._accepted.source:
            return go_template(self._accepted.source.text).insert(given.prompt, given.suffix)
        if not self._session.facts.infill:
            raise InvalidRequestError(f"{self._request.model} does not support insert")
        prefix, suffix, middle = self._session.facts.infill
        return f"{prefix}{given.prompt}{suffix}{given.suffix}{middle}"

    async def _after_context(self, rendered: Rendered) -> Rendered:
        given = self._request.input
        if not isinstance(given, Completion) or not given.context:
            return rendered
        if len(given.context) >= self._context_tokens:
            raise self._too_long(f"{len(given.context)} tokens in `context` alone")
        earlier = (await self._session.detokenize(list(given.context))).decode(errors="replace")
        bos = self._session.facts.bos
        # Some models' BOS opens every turn; for the others it may stand only at the start.
        text = earlier + (rendered.text if rendered.text.count(bos) > 1 else rendered.text.removeprefix(bos))
        return Rendered(text, tuple(mark + len(text) - len(rendered.text) for mark in rendered.marks[-1:]))

    async def _constraint(self, rendered: Rendered) -> Constraint:
        request = self._request
        work = partial(
            constrain,
            self._accepted.format,
            rendered.text,
            tools=request.tools,
            choice=request.tool_choice,
            schema=request.schema,
            think=bool(self._accepted.conversation.think),
            budget=request.thinking_budget,
            continuing=rendered.continuing,
        )
        compiles = needs_grammar(request.schema, request.tools, request.tool_choice)
        return await asyncio.to_thread(work) if compiles else work()

    def _open_thought(self, last: Message) -> str:
        """The thinking of a final assistant message that has nothing else, which the model goes on with."""
        unfinished = last.role == "assistant" and not last.content and not last.tool_calls
        return (
            last.thinking if unfinished and self._accepted.conversation.think and self._accepted.format.thinking else ""
        )

    def _too_long(self, amount: str) -> PromptTooLongError:
        """Clients know this error by the words "prompt is too long"."""
        remedy = " or raise num_ctx" if self._context_tokens < self._session.context_tokens else ""
        return PromptTooLongError(
            f"the prompt is too long: it has {amount} but the context holds {self._context_tokens}, "
            f"the answer included; shorten the prompt{remedy}"
        )
