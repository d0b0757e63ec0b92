"""A request's options, as what they ask of the planner and of the engine."""

import random
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from pannier.chat import budget
from pannier.chat.prompting import Built
from pannier.chat.request import Request
from pannier.engine.ipc.work import Facts, Job, Sampling
from pannier.errors import InvalidRequestError
from pannier.options import Options, recommended, resolve
from pannier.planner.plan import LoadOptions
from pannier.store.model import StoredModel

_SHIFTED_CONTEXTS = 10  # an answer that shifts and never ends is stopped after this many contexts, as in Ollama


async def options(request: Request, model: StoredModel) -> Options:
    """The caller's limit on answers refuses a request for more, and bounds one that names no length."""
    found = resolve(request.options, await budget.run(partial(_recommended, model)) | model.parameters)
    limit = request.caller.answer_tokens
    if limit is None or 0 <= found.num_predict <= limit:
        return found
    if (asked := resolve(request.options, {}).num_predict) > limit:
        raise InvalidRequestError(
            f"the request asks for an answer of {asked} tokens but this key's limit is {limit}; "
            "lower max_tokens, max_output_tokens or num_predict"
        )
    return replace(found, num_predict=limit)


@lru_cache(maxsize=1024)
def _recommended(model: StoredModel) -> dict[str, Any]:
    budget.leave_loop()
    return recommended(model.header.metadata)


def load_options(options: Options) -> LoadOptions:
    return LoadOptions(
        gpu_layers=options.num_gpu if options.num_gpu >= 0 else None,
        main_gpu=options.main_gpu if options.main_gpu >= 0 else None,
        batch_tokens=options.num_batch or None,
        threads=options.num_thread or None,
        use_mmap=options.use_mmap,
    )


def sampling(options: Options, logit_bias: dict[int, float], vocabulary_size: int) -> Sampling:
    for token in logit_bias:
        if not 0 <= token < vocabulary_size:
            raise InvalidRequestError(f"logit_bias names token {token}, but the ids end at {vocabulary_size - 1}")
    return Sampling(
        seed=random.getrandbits(63) if options.seed == -1 else options.seed % 2**63,
        temperature=options.temperature,
        top_k=max(options.top_k, 0),
        top_p=options.top_p,
        min_p=options.min_p,
        typical_p=options.typical_p,
        repeat_penalty=options.repeat_penalty,
        repeat_last_n=options.repeat_last_n,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        logit_bias=logit_bias,
    )


def job(request: Request, options: Options, built: Built, facts: Facts, context_tokens: int) -> Job:
    prompt_tokens = len(built.prompt.tokens)
    unlimited = _SHIFTED_CONTEXTS * context_tokens if request.shift else context_tokens - prompt_tokens
    keep = prompt_tokens if options.num_keep < 0 else options.num_keep + 1  # the BOS token is not counted
    return Job(
        built.prompt,
        sampling(options, request.logit_bias, facts.vocabulary_size),
        context_tokens,
        max_tokens=unlimited if options.num_predict < 0 else max(1, min(options.num_predict, unlimited)),
        shift_keep=min(keep, context_tokens // 2) if request.shift else None,
        top_logprobs=request.top_logprobs,
        grammar=built.constraint.grammar,
        thinking_end=built.constraint.thinking_end,
        thinking_budget=request.thinking_budget if built.constraint.thinking_end else None,
        owner=request.caller.owner,
        client=request.caller.client,
        yields=request.caller.yields,
    )
