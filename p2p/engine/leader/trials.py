"""Has vLLM's scheduler run suspected requests alone, and fails the one that is found out."""

import logging
import re
from collections.abc import Iterable, Set
from typing import Any

from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import create_request_queue
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import Request, RequestStatus

from p2p.engine.leader.scheduler import RingScheduler
from p2p.planning.suspects import Suspects

log = logging.getLogger(__name__)

_SAMPLE_NUMBER = re.compile(r"^\d+_")  # vLLM runs each of `n` samples as a request of its own


class Trials:
    def __init__(self, scheduler: RingScheduler) -> None:
        self._scheduler, self._suspects = scheduler, Suspects()
        self._schedule_all = scheduler.schedule
        scheduler.schedule = self._schedule  # type: ignore[method-assign,assignment]

    def stages_died(self, stages: Set[int], ids: Iterable[str]) -> dict[int, EngineCoreOutputs]:
        """With these requests in flight. Returns the errors to send, by client."""
        in_flight = {id_: self._tokens(id_) or 0 for id_ in ids}
        if (culprit := self._suspects.stages_died(stages, in_flight)) is None:
            return {}
        log.warning("request %s ended rank %d twice, and fails", culprit, min(stages))
        reason = (
            f"rank {min(stages)} ended twice while running this request, the second time with no "
            "other. That rank's log may say why."
        )
        # As the request's own fault, so that no client sends it again.
        error = RequestError(code="validation_error", message=reason)
        scheduler, whole = self._scheduler, _SAMPLE_NUMBER.sub("", culprit)
        samples = [id_ for id_ in scheduler.requests if _SAMPLE_NUMBER.sub("", id_) == whole]
        outputs: dict[int, EngineCoreOutputs] = {}
        for request in scheduler.finish_requests(samples, RequestStatus.FINISHED_ERROR):
            # Without a server, vLLM passes on only the stop reason.
            ending = {"finish_reason": FinishReason.ERROR, "stop_reason": reason, "error": error}
            batch = outputs.setdefault(request.client_index, EngineCoreOutputs())
            batch.outputs.append(EngineCoreOutput(request.request_id, [], **ending))
        return outputs

    def _tokens(self, id_: str) -> int | None:
        request = self._scheduler.requests.get(id_)
        return None if request is None else int(request.num_output_tokens)

    def _schedule(self, *args: Any) -> SchedulerOutput:
        suspects = self._suspects
        while (id_ := suspects.on_trial) is not None:
            if not suspects.review(self._tokens(id_)):
                return self._schedule_alone(self._scheduler.requests[id_], *args)
        return self._schedule_all(*args)

    def _schedule_alone(self, suspect: Request, *args: Any) -> SchedulerOutput:
        scheduler = self._scheduler
        if scheduler.running and scheduler.running[0] is not suspect:
            # The one just cleared waits again, so that the next has all of the KV cache.
            scheduler.preempt(scheduler.running.pop())
            scheduler.executor.preemptions -= 1  # which counts those for lack of room
        others, scheduler.waiting = scheduler.waiting, create_request_queue(scheduler.policy)
        if not scheduler.running:
            others.remove_request(suspect)
            scheduler.waiting.add_request(suspect)
        try:
            return self._schedule_all(*args)
        finally:
            for request in scheduler.waiting:
                others.prepend_request(request)
            scheduler.waiting = others
