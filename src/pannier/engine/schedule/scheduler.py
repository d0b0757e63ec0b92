"""Decides what each step does: plan a batch, let the caller run it, apply the result. No clock, no native call."""

from dataclasses import dataclass

from pannier.engine.schedule import fairness
from pannier.engine.schedule.actions import Action
from pannier.engine.schedule.cells import common_length, is_media, next_boundary
from pannier.engine.schedule.kv_pool import Sequence
from pannier.engine.schedule.prefix_cache import Match, PrefixCache
from pannier.engine.schedule.request import ScheduledRequest

_WORTH_SHARING = 32  # tokens: fewer are not worth a wait or a checkpoint
_HEADROOM = 64  # tokens of answer, per request, that must fit for one more to be admitted


@dataclass(slots=True)
class Chunk:
    """One request's part of a batch: text, or a single tile of an image or a clip."""

    request: ScheduledRequest
    sequence: Sequence
    position: int
    cells: list[int]
    outputs: int  # logits are wanted for this many last cells; all but the first of those are drafts

    @property
    def draft(self) -> list[int]:
        return self.cells[1:] if self.outputs > 1 else []

    @property
    def is_tile(self) -> bool:
        return is_media(self.cells[0])


@dataclass(slots=True)
class Step:
    actions: list[Action]
    chunks: list[Chunk]


class Scheduler:
    def __init__(self, cache: PrefixCache, batch_tokens: int, max_outputs: int) -> None:
        self.cache = cache
        self.running: list[ScheduledRequest] = []  # oldest first
        self.waiting = fairness.FairQueue()
        self._deferred: list[ScheduledRequest] = []  # of batch priority, until no other runs or waits
        self.wanted_tokens = 0  # the pool that the last plan would have liked, if it was short
        self.required_tokens = 0  # the shortest request that is longer than the whole pool
        self._batch_tokens = batch_tokens
        self._max_outputs = max_outputs
        self._after_tile = False
        self._tiles = 0

    @property
    def only_decodes(self) -> bool:
        """Whether the next step is expected to have no prefill."""
        may_admit = self.waiting and self._has_slot and not self.wanted_tokens
        return bool(self.running) and not may_admit and all(request.is_decoding for request in self.running)

    def add(self, request: ScheduledRequest) -> None:
        self.waiting.add(request)
        for yielding in fairness.must_yield([*self.running, *self.waiting]):
            self.remove(yielding)
            self._deferred.append(yielding)

    def remove(self, request: ScheduledRequest) -> None:
        if request.sequence:
            self._stop(request)
        elif request in self._deferred:
            self._deferred.remove(request)
        else:
            self.waiting.remove(request)

    def plan(self, prefill_budget: int, drafts: dict[ScheduledRequest, list[int]]) -> Step:
        """The next batch: a token and its draft for each request that decodes, then prefill up to its budget."""
        self.wanted_tokens = self.required_tokens = 0
        if self._deferred and not (self.running or self.waiting):
            while self._deferred:
                self.waiting.add(self._deferred.pop(0))
        self._pause_until_all_fit()
        if self.waiting and not (self.wanted_tokens and self.running):
            self._admit()
        if too_long := [length for each in self.waiting if (length := len(each.tokens)) > self.cache.pool_tokens]:
            self.required_tokens = min(too_long)
            self.wanted_tokens = max(self.wanted_tokens, self._pool_in_use() + self.required_tokens + _HEADROOM)
        chunks = self._tile() or self._text(prefill_budget, drafts)
        return Step(self.cache.take_actions(), chunks)

    def apply(self, chunk: Chunk, tokens: list[int], ended: bool) -> None:
        """Take the tokens that were sampled from a chunk. All but the last are drafts that proved right."""
        request = chunk.request
        shifted = bool(tokens) and request.extend(tokens)
        if chunk.outputs > 1:
            drafts_kept = len(tokens) - 1 if tokens else 0
            self.cache.cut(chunk.sequence, request.computed - (chunk.outputs - 1 - drafts_kept))
        if request.computed in request.marks:
            self.cache.mark(chunk.sequence)
        if ended:
            self._stop(request)
        elif shifted:
            self._pause(request)

    def _promised(self) -> int:
        return sum(request.uncomputed for request in self.running)

    def _headroom(self) -> int:
        return sum(min(_HEADROOM, request.room) for request in self.running)

    def _pause_until_all_fit(self) -> None:
        while not self.cache.make_room(self._promised()):
            self.wanted_tokens = self.wanted_tokens or self._pool_in_use()
            self._pause(fairness.first_to_pause(self.running))

    def _admit(self) -> None:
        """In the fair order, but for those that wait for another to prefill their prefix, or for room."""
        owed = self.waiting.owed_a_slot(self.running)
        if not (self._has_slot or owed):
            return
        longest = self.cache.pool_tokens  # that may still start in this step
        for request in self.waiting.in_order(self.running):
            if not (self._has_slot or request.client in owed):
                return
            if len(request.tokens) > longest or self._still_follows(request):
                continue
            match = self.cache.match(request.owner, request.tokens)
            if self._follow(request, match):
                continue
            needed = self._pool_needed(request, match)
            if needed > self.cache.pool_tokens:
                self.wanted_tokens = needed + _HEADROOM
                if longest < self.cache.pool_tokens or not self._may_be_passed(request):
                    return
                longest = self.cache.pool_tokens - self._pool_in_use() - _HEADROOM
            elif self.cache.at_hand(match):
                if not self._has_slot:
                    self._pause(fairness.first_to_pause(self.running))
                self._start(request, match)
                owed = self.waiting.owed_a_slot(self.running)
            else:
                return

    @property
    def _has_slot(self) -> bool:
        return self.cache.has_slot and len(self.running) < min(self._max_outputs, self._batch_tokens)

    def _pool_in_use(self, match: Match | None = None) -> int:
        return self.cache.demand(match) + self._promised() + self._headroom()

    def _pool_needed(self, request: ScheduledRequest, match: Match) -> int:
        if not self.running:
            return max(len(request.tokens), self.cache.demand(match))  # alone, it gets whatever there is
        return self._pool_in_use(match) + len(request.tokens) - match.length + min(_HEADROOM, request.room)

    def _may_be_passed(self, request: ScheduledRequest) -> bool:
        """Shorter requests go first only while those run that it has had to wait for from the start."""
        earlier = self.running if request.waits_for is None else request.waits_for
        request.waits_for = [other for other in earlier if other.sequence]
        return bool(request.waits_for)

    def _start(self, request: ScheduledRequest, match: Match) -> None:
        promised = self._promised() + len(request.tokens) - match.length
        self.waiting.remove(request, served=True)
        request.waits_for = None
        self.running.append(request)
        request.sequence = self.cache.open(request.owner, match, promised)
        request.sequence.prompt_length = request.prompt_length
        if request.cached_tokens is None:
            request.cached_tokens = min(match.length, request.prompt_length)
        if match.common - match.length >= _WORTH_SHARING:
            request.marks.add(match.common)  # two prompts parted here, so a third may
        self.cache.make_room(promised)

    def _still_follows(self, request: ScheduledRequest) -> bool:
        if request.follows:
            leader, shared = request.follows
            if leader.sequence and leader.computed < shared:
                return True
        request.follows = None
        return False

    def _follow(self, request: ScheduledRequest, match: Match) -> bool:
        for leader in self.running:
            if leader.owner == request.owner and not leader.is_decoding:
                shared = min(common_length(leader.tokens, request.tokens), len(request.tokens) - 1)
                if shared > leader.computed and shared - match.length >= _WORTH_SHARING:
                    leader.marks.add(shared)
                    request.follows = leader, shared
                    return True
        return False

    def _pause(self, request: ScheduledRequest) -> None:
        self._stop(request)
        self.waiting.add(request, first=True)

    def _stop(self, request: ScheduledRequest) -> None:
        assert request.sequence
        self.cache.close(request.sequence)
        self.running.remove(request)
        request.sequence = None

    def _tile(self) -> list[Chunk]:
        """A tile is a batch of its own. Text gets every other step."""
        if self._after_tile:
            self._after_tile = False
            if any(not request.at_media for request in self.running):
                return []
        if not (clients := fairness.by_client([request for request in self.running if request.at_media])):
            return []
        self._after_tile, self._tiles = True, self._tiles + 1
        request = clients[self._tiles % len(clients)][0]
        start = request.computed
        return [self._chunk(request, request.tokens[start : next_boundary(request.tokens, start + 1)], 0)]

    def _text(self, prefill_budget: int, drafts: dict[ScheduledRequest, list[int]]) -> list[Chunk]:
        decoding = [request for request in self.running if request.is_decoding]
        if len(decoding) < len(self.running):
            prefilling = [r for r in self.running if not (r.is_decoding or r.at_media)]
            uncomputed = sum(request.uncomputed for request in prefilling)
            budget = (
                uncomputed if 4 * uncomputed <= 5 * prefill_budget else prefill_budget
            )  # a small last chunk is a slow one
            budget = min(budget, self._batch_tokens - len(decoding))
            return [self._decode(request, []) for request in decoding] + self._prefill(prefilling, budget)
        drafted = sum(map(len, drafts.values()))
        size = len(decoding) + drafted
        if drafted and (size > min(self._max_outputs, self._batch_tokens) or not self.cache.make_room(size)):
            drafts = {}
        return [self._decode(request, drafts.get(request, [])) for request in decoding]

    def _decode(self, request: ScheduledRequest, draft: list[int]) -> Chunk:
        cells = [request.tokens[-1], *draft[: request.room - 1]]
        return self._chunk(request, cells, len(cells))

    def _prefill(self, prefilling: list[ScheduledRequest], budget: int) -> list[Chunk]:
        """Clients get equal parts of the budget, and what one cannot use goes to the others."""
        chunks: list[Chunk] = []
        clients = fairness.by_client(prefilling)
        for index, requests in enumerate(clients):
            left = budget - sum(len(chunk.cells) for chunk in chunks)
            chunks += self._prefill_client(requests, left // (len(clients) - index))
        return chunks

    def _prefill_client(self, prefilling: list[ScheduledRequest], budget: int) -> list[Chunk]:
        """Short prompts go first, but a quarter of the budget is kept for the oldest."""
        chunks = []
        kept = budget // 4
        for request in sorted(prefilling, key=lambda request: request.uncomputed):
            if request is prefilling[0]:
                kept = 0
            if cells := self._next_text(request, budget - kept):
                budget -= len(cells)
                chunks.append(self._chunk(request, cells, int(len(cells) == request.uncomputed)))
        return chunks

    def _next_text(self, request: ScheduledRequest, limit: int) -> list[int]:
        start = request.computed
        end = start + limit
        if not self.cache.can_rewind:
            end = min([end, *(mark for mark in request.marks if mark > start)])
        cells = request.tokens[start:end]
        return cells[: next((index for index, cell in enumerate(cells) if is_media(cell)), len(cells))]

    def _chunk(self, request: ScheduledRequest, cells: list[int], outputs: int) -> Chunk:
        assert request.sequence
        chunk = Chunk(request, request.sequence, request.sequence.position, cells, outputs)
        self.cache.append(request.sequence, cells)
        return chunk
