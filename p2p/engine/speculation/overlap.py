"""Keeps several windows of a request in flight, while the ring has room to spare.

Such a request is parked, as vLLM sees it, and its windows are steps of their own.
"""

import itertools
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.sched.output import CachedRequestData, SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from p2p.engine.compat import windows
from p2p.engine.speculation.scheduler import DraftingScheduler
from p2p.planning.drafting import CANDIDATES, MODEL_PRIOR
from p2p.planning.lookup import LONGEST_MATCH
from p2p.planning.overlap import Overlap, WindowCosts
from p2p.planning.tree import MIN_REACH, Node, Window
from p2p.protocol.messages import Anchor, Suggestion

_MAX_LOOKUP_TOKENS = 128
_DRAFTER_ROOM_TOKENS = 32  # of KV cache, beyond a window
_FAR_PLACES, _LIKELY = 3, 0.75
_SPARE_BLOCKS = 4  # for each running request
# A server takes in new requests this often while it waits for drafts.
_MAX_WAIT_S = 0.02


@dataclass(eq=False)
class _Stream:
    request: Request
    preemptions: int
    tree: Overlap

    @property
    def is_running(self) -> bool:
        request = self.request
        is_same = request.num_preemptions == self.preemptions
        return bool(request.status == RequestStatus.RUNNING and is_same)


class OverlappingScheduler(DraftingScheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._may_overlap = windows.suit(self)
        self._streams: dict[str, _Stream] = {}
        self._anchored: set[str] = set()  # back from overlap, which the stages have yet to learn
        self._chosen: tuple[_Stream, Window] | None = None
        self._priced: tuple[object, WindowCosts] | None = None
        self._free_at = 0.0  # when the slowest server will be through with all that was sent

    def wait_for_a_window(self) -> bool:
        self._chosen, executor = None, self.executor
        if not self._streams or self.should_schedule() or executor.result_is_back:
            return False
        if not executor.steps_in_flight:
            return False
        until_free_s = self._free_at - time.perf_counter()
        if self._looks_up and not (until_free_s > 0 and self._optional(self._free_at)):
            return False
        executor.wait_for_news(min(until_free_s, _MAX_WAIT_S) if until_free_s > 0 else _MAX_WAIT_S)
        return True

    def should_schedule(self) -> bool:
        if self._streams and self._chosen is None:
            self.executor.begin_turn()
            self._chosen = self._stalled()
            if self._chosen is None and super().should_schedule():
                return True
            if self._chosen is None and (now := time.perf_counter()) >= self._free_at:
                self._chosen = self._optional(now)
            return self._chosen is not None
        return self._chosen is not None or super().should_schedule()

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        chosen, self._chosen = self._chosen, None
        if chosen is None or (scheduled := self._window_step(*chosen)) is None:
            scheduled = super().schedule(throttle_prefills)
            if self._anchored:
                self._anchor(scheduled)
        if self._streams and (tokens := scheduled.total_num_scheduled_tokens):
            sampled = min(tokens, self._costs.longest)
            busy_s = self.executor.pacer.ring.serving_s(tokens, sampled).max()
            self._free_at = max(self._free_at, time.perf_counter()) + float(busy_s)
        return scheduled

    def update_from_output(self, scheduled: SchedulerOutput, output: Any) -> Any:
        if (stream := getattr(scheduled, "stream", None)) is not None:
            return self._take_window(stream, output)
        outputs = super().update_from_output(scheduled, output)
        if self._ready and self._has_room and self._drafts_pay:
            for request in [each for each in self._ready.values() if self._gains(each)]:
                self._begin(request)
        return outputs

    @property
    def _costs(self) -> WindowCosts:
        ring = self.executor.pacer.ring
        if self._priced is None or self._priced[0] is not ring:
            longest = min(1 + self.num_spec_tokens, self._token_budget - 1)
            self._priced = ring, WindowCosts.of(ring, max(longest, 1))
        return self._priced[1]

    @property
    def _has_room(self) -> bool:
        executor, running = self.executor, len(self.running)
        return bool(
            self._may_overlap
            and not self.waiting
            and self._costs.have_room_for(running)
            and executor.pacer.max_steps > running
            and self._unused_blocks >= _SPARE_BLOCKS * running
            and (self._looks_up or executor.ring.reports[-1].drafts_ahead)
        )

    @property
    def _drafts_pay(self) -> bool:
        odds, level = (self._odds, LONGEST_MATCH) if self._looks_up else (self._model_odds, 0)
        return self._lengths(odds).at(level) > 0

    def _gains(self, request: Request) -> bool:
        """A window costs a little more than a step. Close by, only likely drafts repay that."""
        if self._looks_up and self._costs.places < _FAR_PLACES:
            level = self._levels.get(request.request_id, 0)
            if self._odds.chance(level) < _LIKELY:
                return False
        return windows.suit_request(request)

    def _begin(self, request: Request) -> None:
        id_ = request.request_id
        end = min(request.num_prompt_tokens + request.max_tokens, self.max_model_len)
        tree = Overlap(request.num_tokens - 1, request.all_token_ids[-1], end - 2)
        self._streams[id_] = stream = _Stream(request, request.num_preemptions, tree)
        del self._ready[id_]
        self._anchored.discard(id_)
        drafts, request.spec_token_ids = request.spec_token_ids, []
        for node in tree.root.down(drafts).since(tree.root.position + 1):
            node.chance = MODEL_PRIOR[0]
        self._look_ahead(stream)

    def _look_ahead(self, stream: _Stream) -> None:
        draft, matched = self._find(stream.request, _MAX_LOOKUP_TOKENS)
        if not draft:
            return
        lookup = self._lookups[stream.request.request_id]
        self._grow(stream.tree.root, zip(draft, itertools.count(matched)))
        for other in lookup.others(draft[0], CANDIDATES - 1, _MAX_LOOKUP_TOKENS):
            self._grow(
                stream.tree.root, zip(other, itertools.chain([0], itertools.count(2)), strict=False)
            )

    def _grow(self, node: Node, drafts: Iterable[tuple[int, int]]) -> None:
        """Each is a token and its level."""
        reach = 1.0
        for token, level in drafts:
            node = node.child(token)
            node.kind, node.chance = level, self._odds.chance(level)
            if (reach := reach * node.chance) < MIN_REACH:
                break

    def _stalled(self) -> tuple[_Stream, Window] | None:
        """Brings the streams up to date, and gives the window that one of them waits for."""
        for id_ in [id_ for id_, stream in self._streams.items() if not stream.is_running]:
            del self._streams[id_]
        for suggestion in self.executor.take_suggestions():
            self._take(suggestion)
        for id_, stream in list(self._streams.items()):
            tree = stream.tree
            if not tree.is_stalled:
                continue
            goes_on = self._has_room and (tree.in_flight or self._gains(stream.request))
            if goes_on or tree.settled < tree.root.position:
                window = tree.choose(self._costs, len(self.running), time.perf_counter())
                assert window is not None
                return stream, window
            if not tree.in_flight:
                self._ready[id_] = self._streams.pop(id_).request
                self._anchored.add(id_)
        return None

    def _optional(self, now: float) -> tuple[_Stream, Window] | None:
        executor, costs = self.executor, self._costs
        is_full = executor.steps_in_flight >= min(executor.pacer.max_steps, costs.places + 1)
        if is_full or executor.result_is_back or not self._has_room:
            return None
        for stream in sorted(self._streams.values(), key=lambda each: len(each.tree.in_flight)):
            if window := stream.tree.choose(costs, len(self.running), now):
                return stream, window
        return None

    def _window_step(self, stream: _Stream, window: Window) -> SchedulerOutput | None:
        """None if the request has been preempted, as it is when the KV cache is full."""
        if not stream.is_running:
            return None
        request, id_ = stream.request, stream.request.request_id
        first, *drafts = window.tokens
        request.num_computed_tokens = settled = stream.tree.settled
        blocks = self.kv_cache_manager.allocate_slots(
            request,
            window.leaf.position + 1 - settled,
            num_lookahead_tokens=0 if self._looks_up else _DRAFTER_ROOM_TOKENS,
        )
        if blocks is None:
            self.running.remove(request)
            self.preempt(request)
            return None
        self.drafted += stream.tree.send(window, self._costs, time.perf_counter())
        request.num_computed_tokens = stream.tree.settled

        scheduled = self.empty_step()
        scheduled.scheduled_cached_reqs = CachedRequestData(
            req_ids=[id_],
            new_token_ids=[],
            new_block_ids=[blocks.get_block_ids(allow_none=True)],
            num_computed_tokens=[window.start],
            num_output_tokens=[window.start + 1 - request.num_prompt_tokens],
        )
        scheduled.num_scheduled_tokens = {id_: 1 + len(drafts)}
        scheduled.total_num_scheduled_tokens = 1 + len(drafts)
        scheduled.scheduled_spec_decode_tokens = {id_: drafts} if drafts else {}
        scheduled.anchors, scheduled.stream = {id_: Anchor(window.start, first)}, stream
        scheduled.sampled, self._sampled = self._sampled, {}
        self._forget([*scheduled.finished_req_ids, *scheduled.preempted_req_ids])
        self._forget_ended(scheduled)
        return scheduled

    def _anchor(self, scheduled: SchedulerOutput) -> None:
        due = self._anchored.intersection(scheduled.scheduled_cached_reqs.req_ids)
        self._anchored.intersection_update(self._ready)
        tokens = {id_: self.requests[id_].all_token_ids for id_ in due}
        scheduled.anchors = {id_: Anchor(len(each) - 1, each[-1]) for id_, each in tokens.items()}

    def _take_window(self, stream: _Stream, output: Any) -> Any:
        request, tree, id_ = stream.request, stream.tree, stream.request.request_id
        scheduled, gain = SchedulerOutput.make_empty(), ModelRunnerOutput([], [])
        if stream.is_running:
            unjudged = tree.in_flight[0].leaf.position - tree.root.position
            [sampled] = output.sampled_token_ids or [[]]
            if gained := tree.receive(sampled, self._odds.judge):
                self.accepted += sum(node.due > 0 for node in gained)
                # As if a step of vLLM's had held just the root and the drafts after it.
                scheduled.num_scheduled_tokens = {id_: 1 + unjudged}
                scheduled.scheduled_spec_decode_tokens = {id_: [0] * unjudged}
                request.num_in_flight_tokens += 1 + unjudged
                request.num_computed_tokens = tree.settled + 1 + unjudged - len(gained)
                gain = ModelRunnerOutput([id_], [[node.token for node in gained]])
        outputs = self.record(scheduled, gain)
        if gain.req_ids and stream.is_running:
            self._results += 1
            self._look_ahead(stream)
        for suggestion in output.suggestions:
            self._take(suggestion)
        return outputs

    def _take(self, suggestion: Suggestion) -> None:
        if (stream := self._streams.get(suggestion.request_id)) is None:
            return
        root = stream.tree.root
        if stream.tree.origin.position < suggestion.after <= root.position:
            node = root.back_to(suggestion.after).down(suggestion.path)
            for token, chance in suggestion.tokens.items():
                child = node.child(token)
                child.chance = chance if child.kind is None else max(chance, child.chance)
