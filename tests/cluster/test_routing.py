import heapq
import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from pannier.cluster import prefixes
from pannier.cluster.prefixes import BLOCK_TOKENS, PrefixIndex, blocks
from pannier.cluster.routing import MOST_LOADS, SHRINK_AFTER_S, Candidate, route, spread, surplus


def test_node_with_the_model_wins_over_an_idle_one_without():
    nodes = [Candidate("idle", 0, "absent"), Candidate("coming", 0, "loading"), Candidate("busy", 30, "loaded")]

    assert route(nodes).name == "busy"
    assert route(nodes[:2]).name == "coming"


def test_cached_prefix_outweighs_a_little_load_but_not_much():
    def chosen(requests, cached_tokens):
        nodes = [Candidate("cold", 2, "loaded"), Candidate("warm", requests, "loaded", cached_tokens)]
        return route(nodes, cached_tokens + 50).name

    assert chosen(4, 2000) == "warm"
    assert chosen(4, 32) == "cold"
    assert chosen(9, 100_000) == "cold"


def test_first_load_goes_where_it_evicts_nothing_then_where_it_is_quiet_then_where_it_was():
    full, busy = Candidate("full", 0, "absent", has_room=False), Candidate("busy", 2, "absent")
    new, old = Candidate("new", 0, "absent"), Candidate("old", 0, "absent", had_model=True)

    assert [route([full, busy, new, old][:count]).name for count in (2, 3, 4)] == ["busy", "new", "old"]


@pytest.mark.parametrize(
    ("requests", "other", "expected"),
    [
        (2, Candidate("other", 0, "absent"), False),
        (3, Candidate("other", 0, "absent"), True),
        (3, Candidate("other", 0, "absent", has_room=False), True),
        (8, Candidate("other", 1, "absent", has_room=False), False),
        (8, Candidate("other", 4, "absent"), False),
    ],
)
def test_busy_model_spreads_only_to_a_node_that_can_spare_the_effort(requests, other, expected):
    assert spread([Candidate("holder", requests, "loaded"), other]) == (other if expected else None)


def test_a_burst_starts_few_loads_at_once():
    nodes = [Candidate("holder", 500, "loaded"), *(Candidate(str(n), 1, "loading") for n in range(MOST_LOADS))]

    assert spread([*nodes, Candidate("idle", 0, "absent")]) is None
    assert spread([*nodes[:-1], Candidate("idle", 0, "absent")])


def test_idle_copies_go_and_the_latest_stays():
    assert surplus({"a": 2 * SHRINK_AFTER_S, "b": SHRINK_AFTER_S, "c": 3 * SHRINK_AFTER_S}) == ["a", "c"]
    assert surplus({"a": 0, "b": SHRINK_AFTER_S - 1}) == []


def test_index_matches_whole_blocks_of_one_model_and_one_owner():
    tokens, index = list(range(200)), PrefixIndex()
    index.add(blocks("model", "ann", tokens))

    assert index.cached_tokens(blocks("model", "ann", [*tokens[:100], *[0] * 100])) == 96
    assert index.cached_tokens(blocks("model", "ann", [7, *tokens[1:]])) == 0
    assert index.cached_tokens(blocks("model", "bob", tokens)) == 0
    assert index.cached_tokens(blocks("other", "ann", tokens)) == 0


def test_full_index_forgets_the_oldest_prompt_from_its_end(monkeypatch):
    monkeypatch.setattr(prefixes, "MOST_BLOCKS", 6)
    old, new, index = blocks("m", "", [1] * 4 * BLOCK_TOKENS), blocks("m", "", [2] * 4 * BLOCK_TOKENS), PrefixIndex()
    index.add(old)
    index.add(new)

    assert (index.cached_tokens(old), index.cached_tokens(new)) == (2 * BLOCK_TOKENS, 4 * BLOCK_TOKENS)


@dataclass
class SimulatedNode:
    name: str
    requests: int = 0
    ready_at: float | None = None  # when its load of the model ends
    used_at: float = 0.0
    index: PrefixIndex = field(default_factory=PrefixIndex)


class Simulation:
    """Conversations that share a long system prompt. An answer is slower the more requests its node has."""

    def __init__(self, node_count):
        self.nodes = {str(n): SimulatedNode(str(n)) for n in range(node_count)}
        self.rng, self.now = random.Random(1), 0.0

    @property
    def holders(self):
        return [node for node in self.nodes.values() if node.ready_at is not None]

    def run(self, people, seconds):
        """Return the share of later turns that found their conversation cached, and the requests of each node."""
        end, hits, served = self.now + seconds, Counter(), Counter()
        events = sorted((self.now + self.rng.uniform(0, 10), person, "", []) for person in range(people))
        while events:
            self.now, person, answered_by, chain = heapq.heappop(events)
            if answered_by:
                self.nodes[answered_by].requests -= 1
                chain = chain if self.rng.random() < 0.85 else []
                heapq.heappush(events, (self.now + self.rng.uniform(0, 5), person, "", chain))
            elif self.now < end:
                prompt = [*(chain or range(64)), *(self.rng.getrandbits(60) for _ in range(8))]
                node, cached_tokens = self._send(prompt)
                served[node.name] += 1
                hits[cached_tokens >= BLOCK_TOKENS * len(chain)] += bool(chain)
                done_at = max(self.now, node.ready_at) + self.rng.uniform(2, 6) * (1 + node.requests / 8)
                heapq.heappush(events, (done_at, person, node.name, prompt))
        return hits[True] / hits.total(), served

    def shrink(self):
        for name in surplus({node.name: self.now - node.used_at for node in self.holders}):
            self.nodes[name].ready_at = None

    def _send(self, chain):
        candidates = [self._candidate(node, chain) for node in self.nodes.values()]
        chosen = route(candidates, BLOCK_TOKENS * len(chain))
        for loader in filter(None, [chosen, spread(candidates)]):
            if loader.model == "absent":
                self.nodes[loader.name].ready_at = self.now + 2
        node = self.nodes[chosen.name]
        node.requests, node.used_at = node.requests + 1, self.now
        node.index.add(chain)
        return node, chosen.cached_tokens

    def _candidate(self, node, chain):
        model = "absent" if node.ready_at is None else "loading" if node.ready_at > self.now else "loaded"
        return Candidate(node.name, node.requests, model, node.index.cached_tokens(chain))


def test_a_hundred_nodes_fill_evenly_keep_their_conversations_and_shrink_again():
    cluster = Simulation(100)
    cluster.run(people=800, seconds=60)
    assert len(cluster.holders) == 100

    hit_share, served = cluster.run(people=800, seconds=40)
    assert hit_share >= 0.9
    assert len(served) == 100 and max(served.values()) <= 1.3 * served.total() / 100

    cluster.run(people=3, seconds=2 * SHRINK_AFTER_S)
    cluster.shrink()
    assert len(cluster.holders) <= 3
