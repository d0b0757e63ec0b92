"""A request as the scheduler sees it."""

from dataclasses import dataclass

from pannier.engine.ipc.work import Job
from pannier.engine.schedule.cells import is_media, next_boundary
from pannier.engine.schedule.kv_pool import Sequence


@dataclass(eq=False, slots=True)
class ScheduledRequest:
    id: int
    owner: str
    tokens: list[int]  # the prompt, then the answer so far
    prompt_length: int
    marks: set[int]
    tokens_left: int
    context_tokens: int
    shift_keep: int | None
    client: str = ""
    yields: bool = False  # of batch priority
    sequence: Sequence | None = None  # while it runs
    cached_tokens: int | None = None  # found in the cache when it first ran
    follows: tuple[ScheduledRequest, int] | None = None  # a request that is prefilling this much of its prompt
    waits_for: list[ScheduledRequest] | None = None  # those that ran when it was first found not to fit

    @classmethod
    def of(cls, request_id: int, job: Job) -> ScheduledRequest:
        tokens = job.prompt.tokens[:]
        marks = {next_boundary(tokens, mark) for mark in job.prompt.marks or [len(tokens) - 1]}
        left = job.max_tokens
        if job.shift_keep is None:
            left = min(left, job.context_tokens - len(tokens))
        limits = left, job.context_tokens, job.shift_keep
        return cls(request_id, job.owner, tokens, len(tokens), marks, *limits, job.client, job.yields)

    @property
    def computed(self) -> int:
        """How many of its tokens are in the KV cache."""
        return len(self.sequence.tokens) if self.sequence else 0

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_decoding(self) -> bool:
        """Whether its prefill is done: only the token that was sampled last is not in the KV cache."""
        return self.uncomputed == 1

    @property
    def at_media(self) -> bool:
        """Whether its prefill goes on with a tile of an image or a clip."""
        return is_media(self.tokens[self.computed])

    @property
    def room(self) -> int:
        """How many tokens it may gain before it ends or shifts."""
        return min(self.tokens_left, self.context_tokens - len(self.tokens))

    def extend(self, tokens: list[int]) -> bool:
        """Add to the answer, and say whether old tokens had to be dropped to go on."""
        self.tokens += tokens
        self.tokens_left -= len(tokens)
        if self.shift_keep is None or not self.tokens_left or len(self.tokens) < self.context_tokens:
            return False
        # The cache is never rotated: the shortened text is prefilled again like a new prompt.
        keep = min(self.shift_keep, self.context_tokens // 2)
        while keep and next_boundary(self.tokens, keep) != keep:
            keep -= 1
        del self.tokens[keep : next_boundary(self.tokens, (keep + len(self.tokens) + 1) // 2 or 1)]
        self.tokens = self.tokens or tokens[-1:]
        self.prompt_length, self.marks = len(self.tokens), set()
        return True
