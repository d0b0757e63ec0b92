"""Runs a batch, and draws what tokens it can for all its rows at once."""

from collections.abc import Callable
from typing import NamedTuple

from pannier.engine.generate import ranking
from pannier.engine.generate.decoding import Decoding
from pannier.engine.generate.ranking import Logits, Shortlists
from pannier.engine.generate.sampling import draw_together
from pannier.engine.ipc import capabilities
from pannier.engine.ipc.capabilities import Capability
from pannier.engine.llama import loading, ranker
from pannier.engine.llama.context import Context
from pannier.engine.llama.ranker import Ranker, RemoteRows
from pannier.engine.schedule.scheduler import Chunk
from pannier.planner.plan import worker_of


class Outputs(NamedTuple):
    rows: Logits | RemoteRows
    shortlists: Shortlists | None  # if the device made them

    def drawn(self, chunks: list[tuple[Chunk, Decoding]]) -> list[int | None]:
        """A token for each row that needs no more than its largest logits."""
        drawn: list[int | None] = [None] * len(self.rows)
        places: list[int] = []
        draws, lengths, first = [], [], 0
        for chunk, decoding in chunks:
            if chunk.outputs and decoding.shortlist and (self.shortlists or not decoding.is_greedy):
                places += range(first, first + chunk.outputs)
                draws += decoding.draws(chunk.draft)
                lengths.append(decoding.shortlist)
            first += chunk.outputs
        if draws and (shortlists := self.shortlists or self._ranked_here(lengths)):
            if len(places) < len(drawn):
                shortlists = shortlists[0][places], shortlists[1][places]
            for place, token in zip(places, draw_together(draws, shortlists), strict=True):
                drawn[place] = token
        return drawn

    def _ranked_here(self, lengths: list[int]) -> Shortlists | None:
        """Only if enough rows will be sampled to make that cheaper than one at a time."""
        assert not isinstance(self.rows, RemoteRows)
        pays = len(lengths) > 2 and 2 * len(lengths) > len(self.rows)
        return ranking.shortlists(self.rows, max(lengths)) if pays else None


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

    def run(self, chunks: list[Chunk], meanwhile: Callable[[], None]) -> Outputs:
        self._context.process([(each.cells, each.position, each.sequence.slot, each.outputs) for each in chunks])
        if self.leaves_host_free:
            meanwhile()
        return Outputs(*self._ranker.outputs()) if self._ranker else Outputs(self._context.output_rows(), None)
