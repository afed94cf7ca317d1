"""Rank 0's side of speculation: which requests carry drafts, and how many."""

from functools import cache
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request, RequestStatus

from p2p.engine.leader.scheduler import RingScheduler
from p2p.engine.steps import DraftedOutput
from p2p.planning.drafting import LOOKUP_PRIOR, MODEL_PRIOR, DrafterTime, DraftLengths, Odds
from p2p.planning.lookup import LONGEST_MATCH, Lookup
from p2p.protocol import speculation

# Lengths are worked out afresh after this many results, or when the load moves by this factor.
_PLAN_RESULTS = 8
_PLAN_LOAD = 1.25
# A draft model that slept must first read what it missed, which a few last tokens do not repay.
_MIN_TOKENS_TO_WAKE = 16
# A lookup that matches so many tokens is better than a model's draft.
SURE_MATCH = 8


class DraftingScheduler(RingScheduler):
    """N-gram drafts are looked up here. A model's come from the last stage, with each result."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.vllm_config.speculative_config
        self._looks_up: bool = config.method == "ngram"
        self._can_sleep: bool = config.method == "draft_model"
        self._shortest_match: int = config.prompt_lookup_min if self._looks_up else SURE_MATCH
        self._odds, self._model_odds = Odds(LOOKUP_PRIOR), Odds(MODEL_PRIOR)
        self._drafter_time = DrafterTime()
        self._lookups: dict[str, Lookup] = {}
        self._levels: dict[str, int] = {}  # of each request's latest lookup
        self._looked_up: set[str] = set()  # whose drafts that gave
        self._plans: dict[Odds, DraftLengths] = {}
        self._planned_load = self._results = 0
        self._asleep = False
        self.drafted = self.accepted = 0

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        scheduled = super().schedule(throttle_prefills)
        self._forget_ended(scheduled)
        wanted = 0
        if scheduled.num_scheduled_tokens and not self._looks_up:
            wanted = self._lengths(self._model_odds).at(0)
            if wanted and self._asleep:
                left = (_tokens_left(self.requests[id_]) for id_ in scheduled.num_scheduled_tokens)
                wanted *= max(left) >= _MIN_TOKENS_TO_WAKE
            self._asleep = self._can_sleep and not wanted
        scheduled.num_spec_tokens_to_schedule = wanted
        return scheduled

    def _forget_ended(self, scheduled: SchedulerOutput) -> None:
        for id_ in scheduled.finished_req_ids:
            self._lookups.pop(id_, None)
            self._levels.pop(id_, None)
            self._looked_up.discard(id_)

    def update_from_output(self, scheduled: SchedulerOutput, output: Any) -> Any:
        outputs = super().update_from_output(scheduled, output)
        if isinstance(output, DraftedOutput):
            self._learn(scheduled, output)
            self._attach_drafts(output)
        return outputs

    def _learn(self, scheduled: SchedulerOutput, output: DraftedOutput) -> None:
        self._results += 1
        if drafts := scheduled.scheduled_spec_decode_tokens:
            for id_, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
                if tokens and id_ in drafts:
                    drafted, accepted = len(drafts[id_]), len(tokens) - 1
                    if id_ in self._looked_up:
                        self._odds.record(self._levels[id_], drafted, accepted)
                    else:
                        self._model_odds.record(0, drafted, accepted)
                    self.drafted += drafted
                    self.accepted += accepted
        if output.drafts:
            passes = max(1, *map(len, output.drafts))
            self._drafter_time.record(self._planned_load, output.draft_s / passes)

    def _attach_drafts(self, output: DraftedOutput) -> None:
        lengths = self._lengths(self._odds)
        if not ((looks_up := lengths.at(LONGEST_MATCH)) or output.drafts):
            return
        ids, drafts = [], []
        for row, id_ in enumerate(output.req_ids):
            request = self.requests.get(id_)
            if (
                request is not None
                and request.status == RequestStatus.RUNNING
                and output.sampled_token_ids[row]
                and not request.num_in_flight_tokens
            ):
                draft, matched = self._find(request, looks_up) if looks_up else ([], 0)
                if draft := draft and draft[: lengths.at(matched)]:
                    self._looked_up.add(id_)
                elif output.drafts:
                    self._looked_up.discard(id_)
                    draft = output.drafts[row]
                if draft := draft[: _tokens_left(request) - 1]:
                    ids.append(id_)
                    drafts.append(draft)
        self.update_draft_token_ids(DraftTokenIds(ids, drafts))

    def _find(self, request: Request, most: int) -> tuple[list[int], int]:
        id_ = request.request_id
        lookup = self._lookups.get(id_) or self._lookups.setdefault(id_, Lookup())
        draft, matched = lookup.draft(request.all_token_ids, most)
        self._levels[id_] = matched
        return draft if matched >= self._shortest_match else [], matched

    def _lengths(self, odds: Odds) -> DraftLengths:
        load = max(1, min(sum(self.get_request_counts()), self.max_num_active_reqs))
        low, high = sorted((load, self._planned_load))
        if not self._plans or self._results >= _PLAN_RESULTS or high > _PLAN_LOAD * low:
            pass_s, pacer = self._drafter_time.pass_s(load), self.executor.pacer

            @cache
            def round_s(length: int) -> float:
                # A head runs once in every step, to keep its own KV cache whole.
                passes = length if self._can_sleep else max(length, 1)
                return pacer.round_s(load, 1 + length, passes * pass_s)

            allowed = speculation.lengths(self.num_spec_tokens)
            for each in (self._odds, self._model_odds):
                each.fade()
                self._plans[each] = DraftLengths(each, allowed, round_s)
            self._planned_load, self._results = load, 0
        return self._plans[odds]


def _tokens_left(request: Request) -> int:
    return int(request.max_tokens - request.num_output_tokens)
