"""Runs a batch, and draws what tokens it can for all its rows at once."""

from collections.abc import Callable
from typing import NamedTuple

from pannier.engine.generate import ranking
from pannier.engine.generate.decoding import Decoding
from pannier.engine.generate.ranking import Logits, Shortlists
from pannier.engine.generate.sampling import Draws
from pannier.engine.ipc import capabilities
from pannier.engine.ipc.capabilities import Capability
from pannier.engine.llama import loading, ranker
from pannier.engine.llama.context import Context
from pannier.engine.llama.ranker import Ranker, RemoteRows
from pannier.engine.schedule.scheduler import Chunk
from pannier.planner.plan import worker_of


class Shortlisted(NamedTuple):
    """The rows of a batch that need no more than their largest logits."""

    places: list[int]
    draws: Draws
    length: int  # of the longest shortlist


class Outputs(NamedTuple):
    rows: Logits | RemoteRows
    shortlists: Shortlists | None  # if the device made them
    shortlisted: Shortlisted | None

    def drawn(self) -> list[int | None]:
        """A token for each row whose shortlist decides it."""
        drawn: list[int | None] = [None] * len(self.rows)
        if self.shortlisted and (shortlists := self.shortlists or self._ranked_here(self.shortlisted.length)):
            places = self.shortlisted.places
            if len(places) < len(drawn):
                shortlists = shortlists[0][places], shortlists[1][places]
            for place, token in zip(places, self.shortlisted.draws.tokens(shortlists), strict=True):
                drawn[place] = token
        return drawn

    def _ranked_here(self, length: int) -> Shortlists | None:
        assert not isinstance(self.rows, RemoteRows)
        return ranking.shortlists(self.rows, length)


class Stepper:
    """For a context as it is open now."""

    def __init__(self, context: Context, device_sampling: bool | None) -> None:
        self._context, model = context, context.model
        # On a CPU numpy is quicker than ggml's top-k, and on a local card the gain has not been measured.
        wanted = ranker.keeps_rows_remote(context) if device_sampling is None else device_sampling
        possible = capabilities.has(Capability.DEVICE_SAMPLING) and not loading.is_pooling(model)
        self._ranker = Ranker(context) if wanted and possible else None
        on_cards = sum(count for device_id, count in model.placement.layers if not worker_of(device_id))
        self.leaves_host_free = on_cards >= model.layer_count and not model.placement.host_experts

    def run(self, pairs: list[tuple[Chunk, Decoding]], meanwhile: Callable[[], None]) -> Outputs:
        self._context.process([(each.cells, each.position, each.sequence.slot, each.outputs) for each, _ in pairs])
        shortlisted = self._shortlisted(pairs)  # a card is still at work
        if self.leaves_host_free:
            meanwhile()
        rows, shortlists = self._ranker.outputs() if self._ranker else (self._context.output_rows(), None)
        return Outputs(rows, shortlists, shortlisted)

    def _shortlisted(self, pairs: list[tuple[Chunk, Decoding]]) -> Shortlisted | None:
        """The host ranks a batch only if enough rows will be sampled to make that cheaper than one at a time."""
        places: list[int] = []
        draws, lengths, rows = [], [], 0
        for chunk, decoding in pairs:
            if chunk.outputs and decoding.shortlist and (self._ranker or not decoding.is_greedy):
                places += range(rows, rows + chunk.outputs)
                draws += decoding.draws(chunk.draft)
                lengths.append(decoding.shortlist)
            rows += chunk.outputs
        pays = self._ranker or (len(lengths) > 2 and 2 * len(lengths) > rows)
        return Shortlisted(places, Draws(draws), max(lengths)) if draws and pays else None
