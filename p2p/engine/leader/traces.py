"""Notes which rows of which steps were each request's, so that a pool can audit it afterwards."""

from array import array
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from p2p.engine.leader.ring import Ring
from p2p.protocol.audit_messages import Trace
from p2p.protocol.messages import Result, Step


@dataclass
class _Traced:
    request: Request
    first_epoch: int
    epoch: int
    runs: array = field(default_factory=lambda: array("Q"))


class Traces:
    def __init__(self, ring: Ring, core: EngineCore) -> None:
        self._ring, self._requests = ring, core.scheduler.requests
        self._traced: dict[str, _Traced] = {}
        self._admit, core.preprocess_add_request = core.preprocess_add_request, self._name

    def _name(self, asked: EngineCoreRequest) -> Any:
        """The scheduler's requests lack the id that their clients know."""
        if self._ring.is_uncached:
            asked.sampling_params.skip_reading_prefix_cache = True
        admitted = self._admit(asked)
        admitted[0].name = asked.external_req_id or asked.request_id
        return admitted

    def leaving(self, step: Step) -> None:
        assert self._ring.joined is not None
        epoch = self._ring.joined.epoch
        self._tell(step.finished)
        for new in step.new:
            self._traced.setdefault(new.id, _Traced(self._requests[new.id], epoch, epoch))

    def settle(self) -> list[str]:
        """No step follows the last requests. Returns the members that failed their audits."""
        self._tell(list(self._traced))
        return self._ring.settle()

    def _tell(self, ended: list[str]) -> None:
        for each in filter(None, (self._traced.pop(id_, None) for id_ in ended)):
            request = each.request
            trace = Trace(
                request.name,
                each.first_epoch,
                each.epoch,
                request.lora_request and request.lora_request.lora_name,
                request.num_prompt_tokens,
                array("I", request.all_token_ids).tobytes(),
                each.runs.tobytes(),
            )
            self._ring.tell(trace)

    def back(self, step: Step, result: Result) -> None:
        """Only now has every stage got it. A result names requests in the order of their rows."""
        assert self._ring.joined is not None
        positions = dict(zip(step.running.ids, step.running.num_computed_tokens, strict=True))
        for new in step.new:
            positions[new.id] = new.num_computed_tokens
            if each := self._traced.get(new.id):
                each.epoch, each.runs = self._ring.joined.epoch, array("Q")
        row = 0
        for id_ in result.request_ids or step.num_tokens:
            rows = step.num_tokens[id_]
            if each := self._traced.get(id_):
                each.runs.extend((step.number, row, rows, positions[id_]))
            row += rows
