"""One request's use of the cluster. A lost node looks like a lost runner, so `Session` resumes the answer."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from pannier.cluster.dispatcher import Dispatcher, Wish
from pannier.cluster.prefixes import blocks
from pannier.cluster.remote_node import Lease
from pannier.engine.ipc.work import Job, Output, Prompt
from pannier.errors import InvalidRequestError, PannierError, RunnerError
from pannier.fleet.channel import RunnerLostError
from pannier.fleet.channels import RunnerConnection
from pannier.fleet.policy import events
from pannier.fleet.session import Session
from pannier.fleet.status import Stage

MOST_LOSSES = 4  # with no progress between them. A request that ends its nodes must not go through them all


class RoutedSession(Session):
    def __init__(self, request_id: int, wish: Wish, dispatcher: Dispatcher) -> None:
        super().__init__(request_id, self._note)
        self.was_interrupted = False
        self._wish, self._dispatcher = wish, dispatcher
        self._lease: Lease | None = None
        self._losses = 0

    @property
    def stage(self) -> Stage:
        if self._lease and not self._lease.is_opening:
            return self._lease.node.status.stages.get(self._lease.id) or "preparing"
        return "recovering" if self.was_interrupted else "loading" if self._lease else "waiting"

    async def connect(self) -> RunnerConnection:
        """A node that refuses is passed over. If all do, the first refusal is raised."""
        refusals: dict[str, PannierError] = {}
        while not (self._lease and self._lease.connection.is_open):
            if self._lease:
                self._count_loss()
            self.release()
            lease = self._lease = await self._dispatcher.lease(self._wish, refusals)
            try:
                context_tokens = await lease.opened()
                self.admit(lease.connection, context_tokens)
            except RunnerLostError:
                pass
            except InvalidRequestError:
                raise
            except PannierError as refusal:
                refusals[lease.node.name] = refusal
                self.release()
        return self._lease.connection

    async def generate(
        self, job: Job, retokenize: Callable[[], Awaitable[Prompt]] | None = None
    ) -> AsyncGenerator[Output]:
        """Only now is the prompt known, so the request may move to the node that has more of it cached."""
        wish = self._wish
        wish.prompt_tokens = len(job.prompt.tokens)
        wish.blocks = blocks(wish.model.weights_key, job.owner, job.prompt.tokens)
        if self._lease and self._lease.connection.is_open and not self._dispatcher.confirm(self._lease, wish):
            self.release()
        async with aclosing(super().generate(job, retokenize)) as outputs:
            async for output in outputs:
                yield output

    def release(self) -> None:
        if lease := self._lease:
            self._lease = None
            lease.node.release(lease)

    def _count_loss(self) -> None:
        self.was_interrupted = True
        self._losses += 1
        if self._losses >= MOST_LOSSES:
            raise RunnerError(
                f"{MOST_LOSSES} nodes in a row were lost while they had this request; see the server's log"
            )

    def _note(self, event: events.Event) -> None:
        if isinstance(event, events.Progressed):
            self._losses = 0
