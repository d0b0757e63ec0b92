"""The front and real nodes in one process, joined by links that a test can cut or freeze. There is no Ray here."""

import asyncio
import os
import signal
from contextlib import AsyncExitStack, aclosing
from functools import partial

import pytest
from msgspec.structs import replace

from pannier.cluster import blobs, dispatcher, messages, remote_node, routing, session
from pannier.cluster.cluster import Cluster
from pannier.cluster.local_node import LocalNode
from pannier.engine.ipc.work import Job, Prompt, Sampling
from pannier.errors import BusyError, DoesNotFitError, RunnerError
from pannier.model_settings import ModelSettings
from pannier.planner.plan import LoadOptions
from pannier.settings import Settings
from pannier.store.names import parse_name
from pannier.store.store import Store
from tests.support import stores, tiny
from tests.support.answers import broken_answers

PROMPT = "Once upon a time " * 8
JOB = Job(Prompt(list(PROMPT.encode())), Sampling(7, temperature=0), 4096, 40)


class DirectLink:
    def __init__(self, name, node):
        self.name, self.node, self.is_cut, self.thawed = name, node, False, asyncio.Event()
        self.thawed.set()

    async def reports(self, epoch):
        await self._pass()
        async with aclosing(self.node.reports(epoch)) as batches:
            async for batch in batches:
                await self._pass()
                yield batch

    async def send(self, epoch, batch):
        await self._pass()
        await self.node.send(epoch, batch)

    async def _pass(self):
        await self.thawed.wait()
        if self.is_cut:
            raise ConnectionError


class World(AsyncExitStack):
    def __init__(self, folder, weights, plans):
        super().__init__()
        self.folder, self.joined, self._plans = folder, {}, plans
        self.store, self.settings = Store(folder / "models", folder / "cache"), Settings()
        self.store.put(parse_name("tiny"), stores.encoded(stores.manifest(self.store, weights)))
        self.model, self.cluster = self.store.get("tiny"), Cluster(self, self.settings, self.store)

    async def links(self):
        return dict(self.joined)

    async def join(self, name, **settings):
        folder = self.folder / str(len(self.joined))
        (folder / "cache").mkdir(parents=True)
        (folder / "cache" / "plans").symlink_to(self._plans)  # so that only the first load waits for a dry run
        node = LocalNode(Settings(models_dir=folder / "models", cache_dir=folder / "cache", threads=1, **settings))
        await node.start()
        self.push_async_callback(node.stop)
        link = self.joined[folder.name] = DirectLink(name, node)
        link.blobs = folder / "cache" / "cluster-blobs"
        await until(lambda: link.node._outbox and link.node._devices)
        return link

    def open(self):
        return self.cluster.open(self.model, LoadOptions(), None)

    def holders(self):
        return [loaded.node for loaded in self.cluster.loaded()]

    async def answer(self, job=JOB, on_first=None):
        """Return the tokens, and how many of the prompt's were cached."""
        tokens = []
        async with self.open() as opened, aclosing(opened.generate(job)) as outputs:
            async for output in outputs:
                if on_first and not tokens:
                    on_first()
                tokens += [token.id for token in output.tokens]
        return tokens, output.cached_tokens

    async def spread(self):
        async with self.open(), self.open(), self.open():
            await until(lambda: len(self.holders()) == 2)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return tiny.write("llama", tmp_path_factory.mktemp("model")), tmp_path_factory.mktemp("plans")


@pytest.fixture
def run(tmp_path, shared, monkeypatch):
    monkeypatch.setattr("pannier.cluster.cluster._DIRECTORY_S", 0.01)
    monkeypatch.setattr("pannier.cluster.cluster._TIDY_S", 0.05)
    monkeypatch.setattr(messages, "HEARTBEAT_S", 0.02)
    monkeypatch.setattr(remote_node, "_RETRY_S", 0.02)
    monkeypatch.setattr(blobs, "PIECE_BYTES", 300_000)

    async def main(scenario):
        async with World(tmp_path, *shared) as world:
            await world.cluster.start()
            try:
                await scenario(world)
            finally:
                await world.cluster.close()

    return lambda scenario: asyncio.run(main(scenario))


def test_answer_is_whole_after_a_dead_runner_a_cut_link_and_a_drain(run):
    async def scenario(world):
        first, second = await world.join("a", drain_timeout_s=0), await world.join("b")
        job, answers = replace(JOB, max_tokens=400), []

        async def survives(fault):
            answers.append(bytes((await world.answer(job, fault))[0]).decode())

        await survives(lambda: os.kill(world.cluster.loaded()[0].pid, signal.SIGKILL))
        assert world.holders() == ["a"]
        await survives(lambda: setattr(first, "is_cut", True))
        assert world.holders() == ["b"]
        assert [node.problem for node in await world.cluster.nodes()] == ["It does not answer.", ""]

        first.is_cut = False
        await until(lambda: world.holders() == ["a", "b"])
        assert not first.node._leases
        assert world.cluster.recoveries == {"crash": 1, "node": 1}
        assert world.cluster.interrupted == {"resumed": 2, "failed": 0}

        async with world.open() as opened:
            await first.node.drain()
            answers.append(bytes([token.id async for each in opened.generate(job) for token in each.tokens]).decode())
        assert world.holders() == ["b"] and world.cluster.recoveries["node"] == 1
        await until(lambda: not second.node._leases)
        assert broken_answers(world.model.weights, [(PROMPT, answer) for answer in answers], 400) == 0

    run(scenario)


def test_turns_return_to_their_cache_keys_share_none_and_an_idle_copy_goes(run, monkeypatch):
    async def scenario(world):
        await world.join("a"), await world.join("b")
        await world.answer()
        assert world.holders() == ["a"]
        await world.spread()

        ann = replace(JOB, owner="ann")
        async with world.open():  # on a, so that Ann begins on b
            assert (await world.answer(ann))[1] == 0
        assert (await world.answer(ann))[1] == len(JOB.prompt.tokens) - 1
        async with world.open():
            assert (await world.answer(replace(JOB, owner="bob")))[1] == 0

        monkeypatch.setattr(routing, "SHRINK_AFTER_S", 0)
        await until(lambda: len(world.holders()) == 1)
        await world.cluster.unload(world.model)
        assert world.holders() == []

    run(scenario)


def test_damaged_blob_is_not_kept_and_a_deleted_models_blobs_are_freed(run):
    async def scenario(world):
        link, path = await world.join("a"), world.model.paths("model")[0]
        sound = path.read_bytes()
        path.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
        with pytest.raises(RunnerError, match="does not match its digest"):
            await world.answer()
        assert not [file for file in link.blobs.rglob("*") if file.is_file()]

        path.write_bytes(sound)
        await world.answer()
        assert (link.blobs / path.name).read_bytes() == sound

        world.store.delete("tiny")
        await until(lambda: not list(link.blobs.glob("sha256-*")))

    run(scenario)


def test_node_without_room_is_passed_over_and_the_fronts_model_settings_apply(run):
    async def scenario(world):
        await world.join("a", ram_bytes=20 << 20)
        with pytest.raises(DoesNotFitError):
            await world.answer()

        world.settings.model_settings["tiny"] = ModelSettings(parallel=3)
        await world.join("a")
        await until(lambda: len(world.cluster._nodes) == 2)
        await world.answer()
        assert [(each.node, each.plan.shape.slots >= 3) for each in world.cluster.loaded()] == [("a-2", True)]
        assert world.cluster.loaded()[0].plan.shape.slots < 8

    run(scenario)


def test_request_gives_up_with_no_node_or_after_losing_too_many(run, monkeypatch):
    monkeypatch.setattr(dispatcher, "NODE_WAIT_S", 0.05)
    monkeypatch.setattr(remote_node, "SILENCE_S", 0.3)
    monkeypatch.setattr(session, "MOST_LOSSES", 2)

    async def scenario(world):
        with pytest.raises(BusyError, match="pannier cluster join"):
            await world.answer()

        async def freeze(link, epoch, batch):
            if b"Open" in batch:
                link.thawed.clear()

        for name in "abc":
            link = await world.join(name)
            link.send = partial(freeze, link)
        with pytest.raises(RunnerError, match="2 nodes in a row"):
            await world.answer()

    run(scenario)
