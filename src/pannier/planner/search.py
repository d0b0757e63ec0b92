"""The planner: measured costs, devices and options go in, and a plan with its reasons comes out."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from pannier.planner import choice, packing, reasons, shapes
from pannier.planner.costs import Costs, Survey, Traits
from pannier.planner.fitting import Fitter
from pannier.planner.plan import HOST, MIB, ContextShape, Device, LoadOptions, Placement, Plan

CHEAP_ROLLBACK_BYTES = 256 * MIB  # the most that the host gives for speculation on a recurrent model
_CORRECTIONS = 8

Packer = Callable[[Survey, dict[str, int]], packing.Packing | None]


def plan(costs: Costs, devices: Sequence[Device], options: LoadOptions, min_tokens: int) -> Plan:
    """The best plan whose pool holds `min_tokens`. Failing that, the nearest, with `fits` false."""
    for image_max_tokens in _image_limits(costs.traits):
        search = _Search(costs, devices, options, min_tokens, image_max_tokens)
        if (found := search.best()).fits:
            found = search.fitter.completed(search.with_rollback(found))
            break
    return replace(found, reasons=reasons.explain(found, search.fitter, options))


def largest_context(costs: Costs, devices: Sequence[Device], options: LoadOptions) -> int:
    """The longest request that any placement could hold, up to the trained length. 0 if nothing fits."""
    traits = costs.traits
    longest = min(traits.trained_tokens, shapes.passage_tokens(traits)) if traits.pooling else traits.trained_tokens
    search = partial(_Search, costs, devices, options, image_max_tokens=_image_limits(traits)[-1])
    if search(longest).on_host().fits:
        return longest
    pools = [shapes.POOL_STEP, *shapes.round_pools(0, longest - 1), longest]
    fitting = bisect.bisect(pools, False, key=lambda pool: not search(pool).best().fits)
    return min(longest, plan(costs, devices, options, pools[fitting - 1]).context) if fitting else 0


def _image_limits(traits: Traits) -> list[int]:
    """The model's own first. Detail is given up last of all: every other saving costs only time."""
    projector = traits.projector
    return [projector.image_max_tokens, *sorted(projector.lower_limits, reverse=True)] if projector else [0]


class _Search:
    def __init__(
        self, costs: Costs, devices: Sequence[Device], options: LoadOptions, min_tokens: int, image_max_tokens: int
    ) -> None:
        self.costs, self.traits, self.host = costs, costs.traits, devices[-1]
        self.all_on_host = Placement(image_max_tokens=image_max_tokens)
        if projector := self.traits.projector:
            self.all_on_host = replace(self.all_on_host, image_min_tokens=projector.image_min_tokens)
            limited = replace(projector, size=projector.size_at(image_max_tokens), image_max_tokens=image_max_tokens)
            self.traits = replace(self.traits, projector=limited)
        self.fitter = Fitter(costs, devices)
        self.options = replace(options, cache_type=_cache_type(costs, options))
        self.devices = choice.ranked(choice.allowed(devices, options))
        wished_layers = -1 if options.gpu_layers is None else options.gpu_layers
        self.layer_limit = (
            min(wished_layers, self.traits.layer_count) if wished_layers >= 0 else self.traits.layer_count
        )
        self.least_pool = shapes.padded(min(options.pool_tokens or 0, self.traits.trained_tokens) or min_tokens)

    def best(self) -> Plan:
        useful = min(shapes.USEFUL_POOL, shapes.padded(self.traits.trained_tokens))
        nearest = None
        for pool in self._pools(useful, min(useful, shapes.SMALL_POOL), 0) if self.devices else ():
            nearest = self._wholly(pool) or self._partly(pool) or nearest
            if nearest and nearest.fits:
                return nearest
        on_host = self.on_host()
        return on_host if on_host.fits else nearest or on_host

    def on_host(self) -> Plan:
        for pool in self._pools(max(shapes.FIRST_HOST_POOL, shapes.power_above(self.least_pool)), 0):
            for shape in shapes.ladder(self.traits, self.options, pool):
                if (found := self.fitter.check(self.all_on_host, shape)).fits:
                    return found
        return found

    def with_rollback(self, found: Plan) -> Plan:
        """Let a recurrent model take drafts back, where that costs little of what is left."""
        fitter, limit = self.fitter, self.fitter.host_bytes(found) + CHEAP_ROLLBACK_BYTES
        return next((each for each in fitter.with_rollbacks(found) if fitter.host_bytes(each) <= limit), found)

    def _pools(self, *preferred: int) -> list[int]:
        """The preferred pools, as far as the request leaves a choice."""
        if self.options.pool_tokens or self.traits.pooling:
            return [self.least_pool]
        return list(dict.fromkeys(max(pool, self.least_pool) for pool in preferred))

    def _wholly(self, pool: int) -> Plan | None:
        """Every layer on a device. More devices are used before slots and batch shrink; the projector leaves last."""
        for projector_stays in (False, True) if self.traits.projector else (True,):
            for group, shape in self._attempts(pool):
                if found := self._on_group(group, shape, projector_stays):
                    return self._with_larger_pool(group, shape, projector_stays) or found
        return None

    def _attempts(self, pool: int) -> Iterator[tuple[list[Device], ContextShape]]:
        limited = self.layer_limit < self.traits.layer_count
        ladder = self._split_ladder(pool) if limited else shapes.ladder(self.traits, self.options, pool)
        comfortable = [shape for shape in ladder if shapes.is_comfortable(shape, ladder[0])]
        for group in choice.groups(self.devices, spread=self.options.spread):
            yield from ((group, shape) for shape in comfortable)
        for shape in ladder[len(comfortable) :]:
            yield from ((group, shape) for group in choice.groups(self.devices, spread=self.options.spread))

    def _with_larger_pool(self, group: list[Device], shape: ContextShape, projector_stays: bool) -> Plan | None:
        limit = max(shapes.first_pool_limit(self.traits), shapes.power_above(shape.pool_tokens))
        fixed = self.options.pool_tokens or self.traits.pooling
        larger = [] if fixed else shapes.round_pools(shape.pool_tokens, limit)
        for pool in reversed(larger):
            if found := self._on_group(group, replace(shape, pool_tokens=pool), projector_stays):
                return found
        return None

    def _on_group(self, group: list[Device], shape: ContextShape, projector_stays: bool) -> Plan | None:
        # Filling the fastest first gains nothing among equals, and even filling leaves the pool room to grow.
        even = self.options.spread or len({choice.pace(device) for device in group}) == 1

        def pack(survey: Survey, rooms: dict[str, int]) -> packing.Packing | None:
            return packing.whole(survey, rooms, self.layer_limit, even=even)

        holders = [HOST] if projector_stays else [each.id for each in sorted(group, key=choice.room, reverse=True)]
        for holder in holders:
            if (found := self._confirmed(pack, group, shape, holder)) and found.fits:
                return found
        return None

    def _partly(self, pool: int) -> Plan | None:
        """As much as fits on the devices. A leaner shape is taken only if it moves more there, or spares the host."""

        def pack(survey: Survey, rooms: dict[str, int]) -> packing.Packing | None:
            packed = packing.most(survey, rooms, self.layer_limit)
            return packed if packed.layer_count else None

        def merit(shape: ContextShape) -> tuple[int, int]:
            survey = self.costs.survey(shape)
            packed = packing.most(survey, self._rooms(self.devices, survey, HOST), self.layer_limit)
            return -packed.layer_count, packed.host_experts

        found = None
        for shape in sorted(self._split_ladder(pool), key=merit):
            found = self._confirmed(pack, self.devices, shape, HOST) or found
            if found and found.fits:
                break
        return found

    def _split_ladder(self, pool: int) -> list[ContextShape]:
        return [shapes.for_split(shape, self.options) for shape in shapes.ladder(self.traits, self.options, pool)]

    def _confirmed(
        self, pack: Packer, group: Sequence[Device], shape: ContextShape, projector_device: str
    ) -> Plan | None:
        """Pack, dry-run the result, and pack again with the room that the run showed each device to have.

        A survey is only nearly right for a device that holds part of a model, since its graph is another.
        """
        survey = self.costs.survey(shape)
        rooms = self._rooms(group, survey, projector_device)
        tried: list[packing.Packing] = []
        sound: list[Plan] = []
        while len(tried) < _CORRECTIONS and rooms.get(projector_device, 0) >= 0:
            if not (packed := pack(survey, rooms)) or packed in tried:
                break
            tried.append(packed)
            layers = tuple(reversed(packed.counts.items()))
            placement = replace(
                self.all_on_host, layers=layers, projector_device=projector_device, host_experts=packed.host_experts
            )
            found = self.fitter.check(placement, shape)
            spare = self.fitter.spare(found.shares)
            overdrawn = [device_id for device_id in packed.used if spare[device_id] < 0]
            if not overdrawn:
                sound.append(found)
                if packed.layer_count == self.layer_limit and not packed.host_experts:
                    break
            rooms |= {device_id: packed.used[device_id] + spare[device_id] for device_id in overdrawn or packed.used}
        return min(sound, key=lambda each: (not each.fits, each.host_share.weights), default=None)

    def _rooms(self, group: Sequence[Device], survey: Survey, projector_device: str) -> dict[str, int]:
        host_room = choice.room(self.host) - survey.host.weights - survey.host.compute
        rooms = {
            device.id: min(choice.room(device), host_room - device.reserve_bytes)
            if device.shares_host
            else choice.room(device)
            for device in group
        }
        if self.traits.projector and projector_device != HOST:
            rooms[projector_device] -= self.traits.projector.size
        return rooms


def _cache_type(costs: Costs, options: LoadOptions) -> str:
    """A quantised cache needs flash attention, and heads that are a whole number of its blocks."""
    wished = options.cache_type or "f16"
    if wished == "f16" or costs.traits.pooling or ("q" in wished and options.flash_attention is False):
        return "f16"
    return wished if costs.accepts(wished) else "f16"
