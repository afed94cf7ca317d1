"""What Transformers computes from the unsplit model, in float32, one prompt at a time."""

import functools


@functools.lru_cache(maxsize=2)
def load(folder):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(folder)


def encode(folder, prompt):
    """A prompt is text, or a list of messages."""
    _, tokenizer = load(folder)
    if isinstance(prompt, str):
        return tokenizer(prompt).input_ids
    return tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]


@functools.cache
def _greedy(folder, prompt_ids, tokens):
    import torch

    model, _ = load(folder)
    ids = torch.tensor([prompt_ids])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False
    )
    return output[0, len(prompt_ids) :].tolist()


def greedy(folder, prompt, tokens):
    return _greedy(folder, tuple(encode(folder, prompt)), tokens)


def logprobs(folder, token_ids):
    """The logprob of each token but the first, given those before it."""
    import torch

    model, _ = load(folder)
    ids = torch.tensor([token_ids])
    with torch.no_grad():
        scores = model(ids).logits[0, :-1].log_softmax(-1)
    return scores.gather(1, ids[0, 1:, None])[:, 0].tolist()
