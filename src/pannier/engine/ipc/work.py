"""The work that a runner does, and its results. These values cross the pipe, so they import no native code."""

from typing import Literal

from msgspec import Struct

Ending = Literal["stop", "length"]

SAMPLE_RATE = 16_000
SEGMENT_SAMPLES = 30 * SAMPLE_RATE  # a clip is encoded in segments of this length


class Facts(Struct, frozen=True):
    """What a loaded model says of itself."""

    vocabulary_size: int
    trained_tokens: int
    can_rewind: bool  # false: a cached prompt is reused only up to one of its marks
    bos: str
    eos: str
    infill: tuple[str, ...] = ()  # the tokens before the prefix, the suffix and the middle, if it has them


class Image(Struct, frozen=True, tag=True):
    digest: bytes  # the same for the same pixels
    width: int
    height: int
    data: bytes  # RGB


class Audio(Struct, frozen=True, tag=True):
    digest: bytes  # the same for the same samples
    samples: int
    data: bytes  # mono float32 at SAMPLE_RATE


Media = Image | Audio


class Prompt(Struct, frozen=True):
    """A prompt with one entry per cell of the cache. The cells of images and audio are negative numbers."""

    tokens: list[int]
    marks: list[int] = []  # lengths at which later prompts are likely to branch off
    media: list[Media] = []


class Sampling(Struct, frozen=True):
    seed: int
    temperature: float = 0.8
    top_k: int = 40  # 0 keeps all
    top_p: float = 0.9
    min_p: float = 0.0
    typical_p: float = 1.0
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64  # -1 looks at everything
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}


class Job(Struct, frozen=True):
    """One answer to generate."""

    prompt: Prompt
    sampling: Sampling
    context_tokens: int  # prompt and answer together; at least one more than the prompt
    max_tokens: int  # at least 1
    shift_keep: int | None = None  # at the context's end: keep this many, drop half of the rest and go on
    top_logprobs: int | None = None  # None reports no logprobs
    grammar: str | None = None  # llguidance's, over plain text: special tokens are matched by their spelling
    thinking_end: str | None = None  # the answer opens inside thinking, and the grammar starts after this text
    thinking_budget: int | None = None  # after this many tokens, thinking_end is forced
    owner: str = ""  # only jobs of one owner share prefixes
    client: str = ""  # slots and prefill are shared fairly between clients
    yields: bool = False  # of batch priority: it is paused while the runner has a job that does not yield


class Choice(Struct, frozen=True, array_like=True):
    piece: bytes
    logprob: float


class Token(Struct, frozen=True, array_like=True):
    id: int
    piece: bytes  # may end inside a character; special tokens are spelled out
    logprob: float | None = None
    alternatives: list[Choice] = []


class Output(Struct, frozen=True, array_like=True):
    """What one step added to one answer. The end-of-generation token is not among the tokens."""

    tokens: list[Token]
    ending: Ending | None = None
    cached_tokens: int = 0  # of the prompt; the same in every output
    drafted_tokens: int = 0  # in this step
    accepted_tokens: int = 0  # of those


class Passages(Struct, frozen=True):
    """Texts to embed or, with a query, to score against it."""

    texts: list[str]
    context_tokens: int
    truncate: bool
    query: str | None = None
    client: str = ""
    yields: bool = False  # as for a Job


class Vectors(Struct, frozen=True):
    """A row per passage, in order, not normalised. A score is a row of one."""

    float32: bytes
    width: int
    token_count: int
