"""All the devices that a server may use."""

import logging
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from pannier import llama_build
from pannier.devices import children, gpus, host, nvidia, workers
from pannier.devices.readings import GpuReading
from pannier.planner.plan import Device, worker_of

log = logging.getLogger("pannier.devices")
_NOT_GPUS = {"cpu", "rpc", "blas", "zendnn"}


class Machine:
    """Remembers which devices there are, but never how much they had free."""

    def __init__(
        self, worker_addresses: Sequence[str], ram_bytes: int | None, use_integrated: bool | None = None
    ) -> None:
        self._addresses, self._ram_bytes = worker_addresses, ram_bytes
        self._use_integrated = use_integrated
        self._cards: list[Device] | None = None
        self._workers: dict[str, list[Device]] = {}

    def probe(self, busy: Collection[str] = (), snapshot_bytes: int = 0) -> list[Device]:
        """GPUs, workers, then the host. A busy worker is not asked: it answers only the runner that it serves."""
        leased = {worker[0] for device_id in busy if (worker := worker_of(device_id))}
        remote = []
        if self._addresses:
            with ThreadPoolExecutor(len(self._addresses)) as pool:
                remote = list(pool.map(lambda address: self._worker(address, address in leased), self._addresses))
        memory = host.probe(self._ram_bytes, snapshot_bytes)
        return [*self._gpus(memory), *(device for devices in remote for device in devices), memory]

    def _gpus(self, memory: Device) -> list[Device]:
        backends = llama_build.backends() - _NOT_GPUS
        # Any other backend would show the NVIDIA cards a second time.
        if "cuda" in backends and (cards := self._cuda_cards()):
            wanted = (card for card in cards if not (card.shares_host and self._use_integrated is False))
            return [nvidia.probe(card, memory) for card in wanted]
        if not backends - {"cuda"}:
            return []
        if (found := children.list_devices("pannier.engine.programs.probe", list[GpuReading])) is None:
            log.warning("The GPU driver failed or hung when asked for its devices, so none is used for this load.")
        return gpus.devices(found or [], self._use_integrated)

    def _cuda_cards(self) -> list[Device]:
        if self._cards is None:
            if (found := children.list_devices("pannier.devices.cuda_cards", list[Device])) is None:
                log.warning("The CUDA driver is missing or failed, so no NVIDIA card is used for this load.")
                return []
            self._cards = [nvidia.identified(card) for card in found]
        return self._cards

    def _worker(self, address: str, leased: bool) -> list[Device]:
        if "rpc" not in llama_build.backends():
            return [workers.unusable(address, "llama.cpp was built without RPC; `pannier doctor` says how to add it")]
        if leased:
            known = self._workers.get(address) or [workers.unusable(address, "")]
            return [replace(device, free_bytes=0, problem="") for device in known]
        self._workers[address] = workers.probe(address)
        return self._workers[address]
