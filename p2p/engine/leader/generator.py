"""The scheduler's vLLM engine: requests in, completions out."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import jinja2
from vllm.exceptions import ChatTemplateResolutionError, VLLMClientError
from vllm.lora.request import LoRARequest
from vllm.renderers.params import ChatParams
from vllm.sampling_params import (
    RepetitionDetectionParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from vllm.v1.engine.llm_engine import LLMEngine

from p2p.data.fields import TEMPLATE
from p2p.data.prompts import Request
from p2p.data.results.writer import Completion
from p2p.engine import failures
from p2p.engine.leader import core
from p2p.engine.leader.context import Leader
from p2p.node.holding import adapters_of

# Between two steps, so that the ring starts on the first prompts while the rest are tokenized.
_ADMITTED_AT_ONCE = 64


@dataclass(frozen=True)
class Answer:
    """A request's completions, or why it has none."""

    position: int
    completions: list[Completion] = field(default_factory=list)
    prompt_tokens: int = 0
    prompt_logprobs: list[Any] | None = None
    prompt_token_id_logprobs: list[Any] | None = None
    error: str | None = None


class Generator:
    def __init__(self, leader: Leader) -> None:
        with core.executor_class(leader) as executor:
            engine = LLMEngine(leader.config, executor, log_stats=False)
        self.leader, self.engine = leader, engine
        self.executor = core.attach(engine.engine_core.engine_core, leader)
        self._adapters = {
            each.name: LoRARequest(each.name, number, str(each.store.folder))
            for number, each in enumerate(adapters_of(leader.settings), 1)
        }
        for adapter in self._adapters.values():
            engine.add_lora(adapter)
        self._model_defaults = engine.model_config.get_diff_sampling_param()
        end_ids = engine.model_config.try_get_generation_config().get("eos_token_id")
        self._end_ids = [end_ids] if isinstance(end_ids, int) else end_ids or []

    @property
    def draft_tokens(self) -> tuple[int, int]:
        """How many drafted tokens a ring has checked, and how many of them were right."""
        scheduler = self.engine.engine_core.engine_core.scheduler
        return getattr(scheduler, "drafted", 0), getattr(scheduler, "accepted", 0)

    def close(self) -> None:
        """After a good run. After a failure the device may never answer, so do not wait for it."""
        if self.executor is None:
            self.engine.engine_core.shutdown()

    def generate(
        self,
        requests: Iterable[Request],
        sampling: Mapping[str, Any],
        is_draining: Callable[[], bool] = lambda: False,
        positions: Iterable[int] | None = None,
    ) -> Iterator[Answer]:
        """Answer every request, in the order they finish. `sampling` fills in what a row omits.

        Requests are taken as there is room for them, and by default `positions` counts them.
        While `is_draining`, only those that have begun are answered.
        """
        engine = self.engine
        # Enough to refill the running batch at once, without tokenizing a whole file up front.
        window = 2 * engine.vllm_config.scheduler_config.max_num_seqs
        burst = window if self.executor is None else _ADMITTED_AT_ONCE
        waiting, has_more = zip(positions or count(), requests, strict=False), True
        with failures.explained(0, "generating"):
            while has_more or engine.has_unfinished_requests():
                if is_draining():
                    has_more = False
                    self._drop_unstarted()
                for _ in range(burst):
                    if not has_more or engine.get_num_unfinished_requests() >= window:
                        break
                    if (taken := next(waiting, None)) is None:
                        has_more = False
                    elif error := self._admit(*taken, sampling):
                        yield Answer(taken[0], error=error)
                for output in engine.step() if engine.has_unfinished_requests() else ():
                    if output.finished:
                        yield _answer(output)

    def _drop_unstarted(self) -> None:
        scheduler = self.engine.engine_core.engine_core.scheduler
        if ids := [r.request_id for r in scheduler.waiting if not r.num_output_tokens]:
            states = self.engine.output_processor.request_states
            self.engine.abort_request(list({states[id_].external_req_id for id_ in ids}))

    def _admit(self, position: int, request: Request, sampling: Mapping[str, Any]) -> str | None:
        """Hand a request to the engine. Returns the reason if it is refused."""
        renderer = self.engine.renderer
        try:
            values = {**sampling, **request.sampling}
            template = {key: values.pop(key) for key in TEMPLATE if key in values}
            params = self._params(values)
            if request.messages is None:
                [prompt] = renderer.render_cmpl([{"prompt": request.prompt}])
            else:
                named = template.pop("chat_template_kwargs", {})
                new_turn = {"add_generation_prompt": not template.get("continue_final_message")}
                chat = ChatParams(chat_template_kwargs=new_turn | named | template)
                _, [prompt] = renderer.render_chat([request.messages], chat)
            self.engine.add_request(
                str(position), prompt, params, lora_request=self._adapter(request)
            )
        except ChatTemplateResolutionError:
            return 'this model has no chat template. Send a "prompt", without --chat.'
        except (VLLMClientError, ValueError, TypeError, jinja2.TemplateError) as error:
            return failures.describe(error)
        return None

    def _adapter(self, request: Request) -> LoRARequest | None:
        """A row's "model" names an adapter, or the model itself. It may leave out the only one."""
        adapters, name = self._adapters, request.extra.get("model")
        if not adapters or name == self.leader.settings.model:
            return None
        if name is None and len(adapters) == 1:
            [name] = adapters
        if not isinstance(name, str) or name not in adapters:
            known = ", ".join([*adapters, self.leader.settings.model])
            raise ValueError(f'"model" must say which of these is to answer: {known}.')
        return adapters[name]

    def _params(self, given: Mapping[str, Any]) -> SamplingParams:
        # With no length from anywhere, an answer runs until it ends or the context is full.
        values = {"max_tokens": None, **self._model_defaults, **given}
        if values.get("logprobs") is False:
            del values["logprobs"]
        if not values.get("ignore_eos"):
            # vLLM adds these too, but after it has built the set that its scheduler looks in.
            values["stop_token_ids"] = [*values.get("stop_token_ids", ()), *self._end_ids]
        for name, kind in (
            ("structured_outputs", StructuredOutputsParams),
            ("repetition_detection", RepetitionDetectionParams),
        ):
            if name in values:
                values[name] = kind(**values[name])
        return SamplingParams(**values, output_kind=RequestOutputKind.FINAL_ONLY, skip_clone=True)


def _answer(output: Any) -> Answer:
    position = int(output.request_id)
    for completion in output.outputs:
        if completion.finish_reason in ("error", "abort"):
            unknown = "vLLM could not finish this request; its log says why."
            return Answer(position, error=completion.stop_reason or unknown)
    completions = [
        Completion(
            index=completion.index,
            text=completion.text,
            finish_reason=completion.finish_reason,
            token_ids=list(completion.token_ids),
            logprobs=_logprobs(completion.token_ids, completion.logprobs),
        )
        for completion in output.outputs
    ]
    prompt = output.prompt_token_ids
    scores = output.prompt_token_id_logprobs
    return Answer(
        position,
        completions,
        prompt_tokens=len(prompt),
        prompt_logprobs=_logprobs(prompt, output.prompt_logprobs),
        prompt_token_id_logprobs=None if scores is None else scores.tolist(),
    )


def _logprobs(token_ids: Sequence[int], positions: Any) -> list[Any] | None:
    """For each token: its own logprob, and under `top` every candidate that was asked for."""
    if not positions:
        return None

    def entry(token_id: int, found: Any) -> dict[str, Any]:
        token, rank = found.decoded_token, found.rank
        return {"token_id": token_id, "token": token, "logprob": found.logprob, "rank": rank}

    return [
        candidates
        and entry(token_id, candidates[token_id])
        | {
            "top": [
                entry(*pair) for pair in sorted(candidates.items(), key=lambda c: -c[1].logprob)
            ]
        }
        for token_id, candidates in zip(token_ids, positions, strict=True)
    ]
