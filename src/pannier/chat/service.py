"""Everything that a client can ask of a model, whatever dialect it speaks."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager
from functools import partial
from time import perf_counter_ns
from typing import Any

from msgspec.structs import replace

from pannier.chat import budget, intake, jobs, vectors
from pannier.chat.caller import OPERATOR, Caller
from pannier.chat.capabilities import Abilities, abilities
from pannier.chat.generation import Generation
from pannier.chat.intake import Accepted
from pannier.chat.loading import Loader
from pannier.chat.media import Decoder
from pannier.chat.placeholders import PLACEHOLDER
from pannier.chat.preparation import Preparation
from pannier.chat.prompting import Prompter
from pannier.chat.request import Done, Embeddings, Event, Request, Scores, Started, Usage
from pannier.engine.ipc.work import Media, Passages, Vectors
from pannier.errors import InvalidRequestError
from pannier.fleet.interface import FleetLike
from pannier.fleet.session import OnCount, Session, ignore_count
from pannier.options import Options, resolve
from pannier.settings import Settings
from pannier.store.model import StoredModel
from pannier.store.store import Store

MAX_PASSAGES = 8192
MAX_TOKENIZED_CHARS = 2_000_000  # llama.cpp takes about 70 bytes for each


class Service:
    def __init__(self, settings: Settings, store: Store, fleet: FleetLike) -> None:
        self._settings, self._store, self._loader = settings, store, Loader(settings, fleet)
        self._decoder = Decoder()

    async def generate(self, request: Request, shared: Preparation | None = None) -> AsyncGenerator[Event]:
        """Every refusal that can be known is raised before Started. Close the generator to cancel.

        Requests that differ only in their seeds may share a preparation.
        """
        arrived = perf_counter_ns()
        model = self._store.get(request.model)
        if intake.is_empty(request):
            options = resolve(request.options, model.parameters)
            yield await self._load_or_unload(model, options, request.keep_alive_s, request.caller)
            return
        options, shared = await jobs.options(request, model), shared or Preparation()
        async with self._opened(request, model, options, shared) as (accepted, prompter, session, load_ns):
            built = await shared.once("prompt", partial(prompter.fitted, options.num_predict))
            if request.render_only:
                text = PLACEHOLDER.sub(r"[img-\1]", built.text)
                done = Done("stop", rendered=text, image_count=len(built.prompt.media))
            else:
                # An answer that outgrows the memory of the moment asks for more. Only its context may cut it short.
                most = session.context_tokens if request.shift else session.facts.trained_tokens
                job = jobs.job(request, options, built, session.facts, self._context_tokens(options, most))
                generation = Generation(accepted, options, built)
                yield Started(len(job.prompt.tokens), generation.tally)
                async with aclosing(session.generate(job, partial(prompter.again, options.num_predict))) as outputs:
                    async for output in outputs:
                        for delta in generation.take(output):
                            for call in delta.tool_calls:
                                await generation.check(call)
                            yield delta
                        if generation.ended:
                            break
                done = await generation.done(session)
        # The model is let go first, so that a client that is slow to read the end does not hold it.
        usage = replace(done.usage, load_ns=load_ns, total_ns=perf_counter_ns() - arrived)
        yield replace(done, usage=usage, truncated_messages=built.dropped_messages)

    async def count_tokens(self, request: Request) -> int:
        """The length of the request's whole prompt, whether or not it fits."""
        model = self._store.get(request.model)
        if intake.is_empty(request):
            return 0
        options = resolve(request.options, model.parameters)
        async with self._opened(request, model, options, Preparation()) as (_, prompter, _, _):
            return len((await prompter.whole()).prompt.tokens)

    async def embed(
        self,
        model: str,
        texts: list[str],
        *,
        truncate: bool = True,
        dimensions: int | None = None,
        normalize: bool = True,
        options: Mapping[str, Any] | None = None,
        keep_alive_s: float | None = None,
        caller: Caller = OPERATOR,
        on_count: OnCount = ignore_count,
    ) -> Embeddings:
        if dimensions is not None and dimensions < 0:
            raise InvalidRequestError(f"dimensions must be positive, not {dimensions}")
        stored, able = await self._find(model)
        if "embedding" not in able.capabilities:
            raise InvalidRequestError(f'"{model}" does not support embeddings; choose an embedding model')
        rows, usage = await self._read(stored, Passages(texts, 0, truncate), options, keep_alive_s, caller, on_count)
        work = partial(vectors.embeddings, rows, dimensions, normalize)
        return Embeddings(await budget.run(work, len(rows.float32)), usage)

    async def rerank(
        self,
        model: str,
        query: str,
        documents: list[str],
        *,
        truncate: bool = True,
        options: Mapping[str, Any] | None = None,
        keep_alive_s: float | None = None,
        caller: Caller = OPERATOR,
        on_count: OnCount = ignore_count,
    ) -> Scores:
        stored, able = await self._find(model)
        if not able.ranks:
            raise InvalidRequestError(f'"{model}" does not support reranking; choose a cross-encoder')
        passages = Passages(documents, 0, truncate, query)
        rows, usage = await self._read(stored, passages, options, keep_alive_s, caller, on_count)
        return Scores(vectors.relevance(rows, able.architecture), usage)

    async def tokenize(self, model: str, text: str, caller: Caller = OPERATOR) -> list[int]:
        if len(text) > MAX_TOKENIZED_CHARS:
            raise InvalidRequestError(
                f"the text has {len(text)} characters and the limit is {MAX_TOKENIZED_CHARS}; send it in parts"
            )
        async with self._as_stored(model, caller) as session:
            return (await session.tokenize([text], add_special=False)).tokens

    async def detokenize(self, model: str, tokens: list[int], caller: Caller = OPERATOR) -> str:
        if len(tokens) > MAX_TOKENIZED_CHARS:
            raise InvalidRequestError(
                f"the request has {len(tokens)} tokens and the limit is {MAX_TOKENIZED_CHARS}; send them in parts"
            )
        async with self._as_stored(model, caller) as session:
            return (await session.detokenize(tokens)).decode(errors="replace")

    def _as_stored(self, name: str, caller: Caller) -> AbstractAsyncContextManager[Session]:
        model = self._store.get(name)
        return self._loader.open(model, resolve({}, model.parameters), None, caller)

    async def _find(self, name: str) -> tuple[StoredModel, Abilities]:
        model = self._store.get(name)
        return model, await budget.run(partial(abilities, model, self._settings.go_template))

    def _context_tokens(self, options: Options, most: int) -> int:
        return min(options.num_ctx or self._settings.context_length or most, most)

    async def _load_or_unload(
        self, model: StoredModel, options: Options, keep_alive_s: float | None, caller: Caller
    ) -> Done:
        if keep_alive_s == 0:
            await self._loader.unload(model, caller)
            return Done("unload")
        async with self._loader.open(model, options, keep_alive_s, caller) as session:
            return Done("load", context_tokens=self._context_tokens(options, session.context_tokens))

    @asynccontextmanager
    async def _opened(
        self, request: Request, model: StoredModel, options: Options, shared: Preparation
    ) -> AsyncIterator[tuple[Accepted, Prompter, Session, int]]:
        """Check the request, then hold its model. The last value is the wait for that, in nanoseconds."""

        async def accept() -> tuple[Accepted, list[Media]]:
            work = partial(intake.accept, request, model, self._settings.go_template)
            accepted = await budget.run(work, intake.size(request))
            return accepted, await shared.held.enter_async_context(self._decoder.decoded(accepted.media_files))

        async with shared:
            accepted, media = await shared.once("input", accept)
            asked = perf_counter_ns()
            async with self._loader.open(model, options, request.keep_alive_s, request.caller) as session:
                prompter = Prompter(accepted, media, session, self._context_tokens(options, session.context_tokens))
                yield accepted, prompter, session, perf_counter_ns() - asked

    async def _read(
        self,
        model: StoredModel,
        passages: Passages,
        requested: Mapping[str, Any] | None,
        keep_alive_s: float | None,
        caller: Caller,
        on_count: OnCount,
    ) -> tuple[Vectors, Usage]:
        arrived, options = perf_counter_ns(), resolve(requested or {}, model.parameters)
        if len(passages.texts) > MAX_PASSAGES:
            raise InvalidRequestError(
                f"the request has {len(passages.texts)} inputs and the limit is {MAX_PASSAGES}; send them in parts"
            )
        if not passages.texts:
            await self._load_or_unload(model, options, keep_alive_s, caller)
            return Vectors(b"", 1, 0), Usage()
        async with self._loader.open(model, options, keep_alive_s, caller) as session:
            load_ns = perf_counter_ns() - arrived
            context_tokens = self._context_tokens(options, session.context_tokens)
            passages = replace(passages, context_tokens=context_tokens, client=caller.client, yields=caller.yields)
            rows = await session.embed(passages, on_count)
        total_ns = perf_counter_ns() - arrived
        return rows, Usage(rows.token_count, load_ns=load_ns, prompt_ns=total_ns - load_ns, total_ns=total_ns)
