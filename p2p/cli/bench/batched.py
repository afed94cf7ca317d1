"""Transformers' batched `generate`, as a baseline. Importing this imports torch."""

import time
import timeit
from typing import Any

import torch
import transformers
from msgspec.structs import replace

from p2p.cli.bench.measure import digest
from p2p.cli.bench.runs import Run, Workload, timed


class Batched:
    def __init__(self, folder: str, dtype: str, trust_remote_code: bool) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, padding_side="left", trust_remote_code=trust_remote_code
        )
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, trust_remote_code=trust_remote_code
        )
        # Where the processor has no 16-bit products, torch emulates them several times slower.
        if dtype == "auto" and _product_s(torch.float32) < _product_s(self._model.dtype):
            self._model.float()

    def measure(self, workload: Workload) -> Run:
        tokenizer, texts = self._tokenizer, workload.texts()
        ends = self._model.generation_config.eos_token_id if workload.is_chat else None
        times: list[float] = []

        def stamp(tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            times.append(time.perf_counter())
            return torch.zeros(len(tokens), dtype=torch.bool)

        started, cpu_s = time.perf_counter(), time.process_time()
        if workload.is_chat:
            chats = [[{"role": "user", "content": text}] for text in texts]
            texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        batch = tokenizer(
            texts, padding=True, return_tensors="pt", add_special_tokens=not workload.is_chat
        )
        with torch.inference_mode():
            rows = self._model.generate(
                **batch,
                do_sample=False,
                max_new_tokens=workload.tokens,
                eos_token_id=ends,
                pad_token_id=tokenizer.pad_token_id,
                stopping_criteria=transformers.StoppingCriteriaList([stamp]),
            )
        answers = [_until(row, ends) for row in rows[:, batch["input_ids"].shape[1] :].tolist()]
        tokenizer.batch_decode(answers)  # as the engines do
        ended, cpu_s = time.perf_counter(), time.process_time() - cpu_s

        arrivals = [times[: len(answer)] for answer in answers]
        run = timed(arrivals, started, ended, int(batch["attention_mask"].sum()), cpu_s)
        return replace(run, answers=digest(answers))


def _product_s(dtype: torch.dtype) -> float:
    """The best time of a small model's layer on a batch."""
    x, weight = torch.ones(64, 576, dtype=dtype), torch.ones(3072, 576, dtype=dtype)
    return min(timeit.repeat(lambda: torch.nn.functional.linear(x, weight), number=1, repeat=10))


def _until(row: list[int], ends: int | list[int] | None) -> list[int]:
    """A row of the batch, without the padding after its end."""
    ends = [ends] if isinstance(ends, int) else ends or []
    return row[: next((n + 1 for n, token in enumerate(row) if token in ends), None)]
