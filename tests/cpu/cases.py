"""Seeded arguments for each of the runner's functions and kernels that the plugin replaces."""

import torch
from torch import float32, int32, int64

SLOTS, VOCABULARY, CONTEXT, DRAFTS, BLOCK = 9, 1100, 64, 3, 16
CASES = {}


class Call:
    """`grid` marks a kernel; `watched` is what it reaches by address; `keep` drops unset memory."""

    def __init__(self, *args, grid=None, watched=(), keep=lambda result: result, **kwargs):
        self.args, self.kwargs = args, kwargs
        self.grid, self.watched, self.keep = grid, watched, keep


def case(name):
    return lambda build: CASES.setdefault(name, build)


def ints(*shape, low=0, high=VOCABULARY, dtype=int32):
    return torch.randint(low, high, shape, dtype=dtype)


def one_of(*values, dtype=float32):
    """A value for each slot, using every one of `values`."""
    return torch.tensor(values * SLOTS, dtype=dtype)[:SLOTS][torch.randperm(SLOTS)]


def starts_of(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).to(int32)


def addresses(tensors):
    return torch.tensor([tensor.data_ptr() for tensor in tensors], dtype=torch.uint64)


class Step:
    """Prefills that start, go on and end, a plain decode, and two decodes with drafts."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.seed, self.odd, self.count = seed, seed % 2 == 1, 6
        kinds = torch.tensor(
            # computed, prefill length, query length, logits
            [
                [0, 30, 9, 1],
                [9, 19, 9, 1],
                [15, 20, 5, 1],
                [22, 8, 1, 1],
                [33, 5, 4, 4],
                [12, 12, 3, 3],
            ],
            dtype=int32,
        )[torch.randperm(self.count)]
        computed, prefill, lengths, self.num_logits = kinds.T
        self.slots = torch.randperm(SLOTS)[: self.count]
        self.computed, self.prefill = ints(SLOTS, high=9), ints(SLOTS, high=9)
        self.computed[self.slots], self.prefill[self.slots] = computed, prefill
        self.starts, self.logit_starts = starts_of(lengths), starts_of(self.num_logits)
        self.lengths = computed + lengths
        self.positions = torch.cat([*map(torch.arange, computed.tolist(), self.lengths.tolist())])
        self.all_tokens, self.tokens = ints(SLOTS, CONTEXT), ints(len(self.positions))
        self.row_slots = self.slots.repeat_interleave(self.num_logits)
        self.drafts_before = torch.cat([torch.arange(n, dtype=int32) for n in self.num_logits])
        self.rows = len(self.row_slots)
        self.logits = torch.randn(self.rows, VOCABULARY + 4)[:, :VOCABULARY].mul_(3)
        self.seeds = ints(SLOTS, low=-(2**63), high=2**63 - 1, dtype=int64)
        self.with_gone = torch.where(torch.arange(self.count) == 2, -1, self.slots)

    @property
    def model_logits(self):
        return self.logits.bfloat16() if self.odd else self.logits


@case("prepare_prefill_inputs")
def _(s):
    coming = ints(1 + s.seed, SLOTS)
    return Call(s.tokens, coming, s.slots, s.starts, s.all_tokens, s.prefill, s.computed)


@case("prepare_pos_seq_lens")
def _(s):
    return Call(s.slots, s.starts, s.computed, ints(40, dtype=int64), ints(SLOTS))


@case("combine_sampled_and_draft_tokens")
def _(s):
    last, drafts = ints(SLOTS, 1, dtype=int64), ints(SLOTS, DRAFTS + 1, dtype=int64)
    batch = s.starts, s.lengths, s.prefill, drafts, s.logit_starts, s.rows
    return Call(s.tokens, s.slots, last, *batch, num_new_sampled_tokens=int(s.seed > 0))


@case("expand_idx_mapping")
def _(s):
    return Call(s.slots, s.rows, s.logit_starts, DRAFTS + 1)


@case("get_num_sampled_and_rejected")
def _(s):
    return Call(ints(s.count, low=1, high=3), s.lengths, s.logit_starts, s.slots, s.prefill)


@case("post_update")
def _(s):
    """Odd seeds are an earlier stage: no counts and no query, but drafts."""
    counts, starts = (None, None) if s.odd else (ints(SLOTS, VOCABULARY, high=3), s.starts)
    drafts = (ints(s.count, DRAFTS, dtype=int64), ints(SLOTS, DRAFTS, dtype=int64)) * s.odd
    results = ints(s.count, 4, high=4, dtype=int64), ints(s.count, high=5), ints(s.count, high=3)
    state = s.with_gone, s.computed, ints(SLOTS, 1, dtype=int64), counts
    return Call(*state, *results, starts, s.all_tokens, ints(SLOTS, high=50), *drafts)


@case("post_update_num_computed_tokens")
def _(s):
    return Call(s.slots, s.computed, s.starts)


@case("get_prompt_logprobs_token_ids")
def _(s):
    return Call(len(s.tokens), s.starts, s.slots, s.computed, s.all_tokens)


@case("_apply_write_kernel")
def _(s):
    writes = s.slots.to(int32), ints(s.count, high=20)
    options = {"grid": (s.count, 1), "BLOCK_SIZE": 16, "MULTI_GROUP": s.odd}
    if not s.odd:
        target, contents = torch.randn(SLOTS, CONTEXT), torch.randn(len(s.tokens))
        return Call(target, CONTEXT, *writes, contents, s.starts[1:], None, **options)
    tables = [ints(SLOTS, 30), ints(SLOTS, 40)]
    rest = s.tokens, s.starts[1:], ints(s.count, high=2)
    return Call(
        addresses(tables), torch.tensor([30, 40]), *writes, *rest, watched=tables, **options
    )


@case("_gather_block_tables_kernel")
def _(s):
    sources, targets = ([ints(SLOTS, 6), ints(SLOTS, 11)] for _ in range(2))
    tables = addresses(sources), addresses(targets), torch.tensor([6, 11])
    used = ints(2, SLOTS, high=7), SLOTS, s.count, s.computed
    windows = torch.tensor([0, 5], dtype=int32), torch.tensor([BLOCK, 4], dtype=int32)
    options = {"grid": (2, s.count + 2), "MASK_SLIDING_WINDOW": s.odd, "BLOCK_SIZE": 16}
    return Call(s.slots, *tables, *used, *windows, watched=sources + targets, **options)


@case("_compute_slot_mappings_kernel")
def _(s):
    tables = [ints(SLOTS, 6), ints(SLOTS, 11)]
    groups = addresses(tables), torch.tensor([6, 11]), torch.tensor([BLOCK, 4], dtype=int32)
    flags = torch.tensor([True, s.odd]), torch.tensor([True, True])
    batch = 48, s.with_gone, s.starts, s.positions
    options = {"CP_SIZE": 1, "CP_INTERLEAVE": 1, "PAD_ID": -1, "TRITON_BLOCK_SIZE": 16}
    out = ints(2, 48, dtype=int64), 48, 0
    return Call(*batch, *groups, *flags, *out, grid=(2, s.count + 1), watched=tables, **options)


@case("_zero_kv_blocks_kernel")
def _(s):
    caches = [ints(SLOTS, 20), ints(SLOTS, 32)]
    layout = addresses(caches), torch.tensor([20, 32]), torch.tensor([12, 32])
    return Call(*layout, s.slots[:3], grid=(3, 2, 2), watched=caches, BLOCK_SIZE=16)


@case("_apply_grammar_bitmask_kernel")
def _(s):
    places = torch.randperm(s.count * 4)[:14].to(int32)
    masks, logits = (
        ints(14, 35, low=-(2**31), high=2**31 - 1),
        s.logits.to([float32, torch.half][s.odd]),
    )
    rest = places, s.logit_starts, masks, 35, VOCABULARY
    return Call(logits, logits.stride(0), *rest, grid=(14, 1), MASK_STRIDE=4)


@case("apply_logit_bias")
def _(s):
    def lists():
        return torch.stack([torch.randperm(12, dtype=int32)[:8] for _ in range(SLOTS)])

    allowed = lists()
    allow = one_of(0, 2, 2, 8, dtype=int32), allowed
    bias = one_of(0, 5, dtype=int32), lists(), torch.randn(SLOTS, 8)
    stop = (
        one_of(0, 30, 30, dtype=int32),
        one_of(0, 3, 3, dtype=int32),
        one_of(0, 1, 1, dtype=int32),
    )
    positions = ints(s.rows, low=27, high=31, dtype=int64)
    # The first row allows only tokens that would stop it too early.
    positions[0], allow[0][s.row_slots[0]] = 0, 2
    for values, value in zip(stop, (30, 3, 1), strict=True):
        values[s.row_slots[0]] = value
    return Call(s.logits, s.row_slots, positions, *allow, *bias, *stop, allowed.clone(), s.odd)


@case("bincount")
def _(s):
    prompts = (s.prefill - ints(SLOTS, high=9)).clamp(min=1)
    tokens = s.all_tokens % (4 if s.odd else VOCABULARY)
    return Call(s.slots, tokens, prompts, s.prefill, ints(SLOTS, 35), ints(SLOTS, VOCABULARY), 30)


@case("apply_penalties")
def _(s):
    penalties = one_of(1, 1.3, 0.7), one_of(0, 0.4, -1), one_of(0, 0.6)
    seen = ints(SLOTS, 35, low=-(2**31), high=2**31 - 1), ints(SLOTS, VOCABULARY, high=3)
    return Call(s.logits, s.row_slots, ints(s.rows, high=3), s.drafts_before, *penalties, *seen)


@case("apply_bad_words")
def _(s):
    """Openings of two tokens match often; each word bans a token of its own."""
    starts = starts_of([1, 2, 3, 4, 2]).repeat(SLOTS, 1)
    words = ints(SLOTS, 12, high=2)
    words[:, starts[0, 1:] - 1] = torch.arange(10, 15, dtype=int32)
    history = s.all_tokens % 2, s.prefill, s.prefill + ints(SLOTS, high=5)
    rest = ints(s.rows, high=2), s.drafts_before, 5
    return Call(s.logits, s.row_slots, words, starts, one_of(0, 5, 3, dtype=int32), *history, *rest)


@case("apply_temperature")
def _(s):
    return Call(s.logits, s.row_slots, one_of(0, 1, 0.6, 1.7))


@case("apply_min_p")
def _(s):
    return Call(s.logits, s.row_slots, one_of(0, 0.01, 0.3, 1))


@case("apply_top_k_top_p")
def _(s):
    k = one_of(1, 20, 900, VOCABULARY, dtype=int32)[s.row_slots] if s.seed != 1 else None
    p = one_of(0.01, 0.5, 0.95, 1)[s.row_slots] if s.seed != 2 else None
    s.logits[::2, ::2] = -torch.inf
    return Call(s.logits, k, p)


@case("gumbel_sample")
def _(s):
    s.logits[::2, :600] = -torch.inf
    noise = one_of(0, 1, 0.6, 5), s.seeds, ints(s.rows, dtype=int64)
    options = {"apply_temperature": s.seed > 1, "is_drafting": s.seed == 2}
    return Call(s.model_logits, s.row_slots, *noise, **options)


@case("compute_token_logprobs")
def _(s):
    return Call(s.logits.repeat(2, 1), ints(2 * s.rows, 1 + s.seed))


@case("_ranks_kernel")
def _(s):
    logits = s.logits.round()
    rest = logits.stride(0), ints(s.rows, dtype=int64), VOCABULARY
    return Call(ints(s.rows, dtype=int64), logits, *rest, grid=(s.rows,), BLOCK_SIZE=2048)


@case("_fill_logprob_token_ids_kernel")
def _(s):
    out = torch.zeros(s.rows, 5, dtype=int64), 5, torch.zeros(s.rows, 5, dtype=torch.bool), 5
    best = ints(s.rows, dtype=int64), ints(s.rows, 3), 3
    named = s.row_slots, one_of(0, 2, 4, dtype=int32), ints(SLOTS, 8), 8
    return Call(*out, *best, *named, grid=(s.rows,), NUM_TOPK=s.seed, PADDED_COLS=4)


@case("get_num_nans")
def _(s):
    """Some steps have none, and infinities are none even where they cancel."""
    if s.seed == 2:
        s.logits[0, :2] = torch.tensor([torch.inf, -torch.inf])
    return Call(s.logits.masked_fill((s.logits > 7) & s.odd, torch.nan))


@case("rejection_sample")
def _(s):
    """Most drafts are the likeliest token, and some are missing."""

    def written(result):
        sampled, counts = result
        return sampled * (torch.arange(DRAFTS + 1) < counts[:, None]), counts

    logits = s.logits[:, :40].contiguous()
    inputs = torch.where(
        torch.rand(s.rows) < 0.85, logits.argmax(1).roll(1), ints(s.rows, low=-1, high=2)
    )
    batch = inputs.to(int32), s.logit_starts, ints(s.rows, dtype=int64), s.slots, s.row_slots
    noise = one_of(0, 1, 1), s.seeds
    return Call(logits, None, *batch, s.drafts_before, *noise, DRAFTS, keep=written)


@case("_gather_draft_sampled_kernel")
def _(s):
    out = ints(s.rows), ints(s.rows, dtype=int64)
    batch = s.tokens, s.positions, ints(s.rows, high=len(s.tokens), dtype=int64), s.row_slots
    return Call(*out, *batch, s.drafts_before, s.prefill, s.rows, grid=(1,), BLOCK_SIZE=16)


@case("_flatten_sampled_kernel")
def _(s):
    counts = torch.minimum(s.num_logits, ints(s.count, high=5))
    sampled = ints(s.count, 4, dtype=int64), 4, counts
    return Call(ints(s.rows, dtype=int64), *sampled, s.logit_starts, grid=(s.count,))


@case("greedy_argmax")
def _(s):
    return Call(s.model_logits.round().masked_fill(s.logits > 9, torch.nan))


def drafter_inputs():
    """Tokens and positions; the requests' starts and lengths."""
    return (ints(48), ints(48, high=40, dtype=int64)), (ints(SLOTS + 1), ints(SLOTS, high=40))


def rejections(s):
    return ints(s.count) % s.num_logits


@case("standalone_ar:_prepare_prefill_inputs_kernel")
def _(s):
    tokens, requests = drafter_inputs()
    target = s.tokens, s.positions, ints(SLOTS, 1), s.slots
    batch = s.starts, s.lengths, rejections(s), SLOTS, 37 if s.odd else CONTEXT
    outputs = *tokens, ints(SLOTS, dtype=int64), *requests
    return Call(*target, *outputs, *batch, grid=(s.count,), BLOCK_SIZE=8)


@case("target_dependent_ar:_prepare_prefill_inputs_kernel")
def _(s):
    tokens, requests = drafter_inputs()
    outputs = ints(SLOTS, dtype=int64), torch.tensor(2), *tokens, *requests
    target = s.tokens, s.positions, s.slots, ints(SLOTS, 1, dtype=int64), ints(1 + s.odd, SLOTS)
    batch = ints(s.count, high=2), rejections(s), s.starts, s.lengths, SLOTS
    return Call(*outputs, *target, *batch, grid=(s.count,), BLOCK_SIZE=8)


@case("target_dependent_ar:_prepare_decode_inputs_kernel")
def _(s):
    tokens, requests = drafter_inputs()
    drafts = ints(SLOTS, DRAFTS, dtype=int64)[: s.count, 0], DRAFTS
    outputs = *tokens, ints(SLOTS, dtype=int64), *requests
    options = {"grid": (s.count + 1,), "BLOCK_SIZE": 8, "ADVANCE_DRAFT_POSITIONS": s.seed > 0}
    return Call(*drafts, s.lengths, rejections(s), *outputs, 20, SLOTS, **options)


@case("target_dependent_ar:_update_draft_inputs_kernel")
def _(s):
    tokens, (_, lengths) = drafter_inputs()
    outputs = ints(SLOTS, DRAFTS, dtype=int64), DRAFTS, torch.randn(48, 12), 12, *tokens
    drafted = ints(s.count, dtype=int64), torch.tensor(s.seed % DRAFTS), torch.randn(8, 12), 12, 12
    rest = ints(SLOTS, dtype=int64), lengths, *drafted, torch.tensor(20, dtype=int32), DRAFTS
    options = {"grid": (s.count,), "BLOCK_SIZE": 8, "ADVANCE_DRAFT_POSITIONS": s.seed > 0}
    return Call(*outputs, *rest, **options)


def histories(s):
    """Of three kinds of token, so that matches of every length occur."""
    lengths, sampled = one_of(1, 3, 9, 40, CONTEXT, dtype=int32), ints(s.count, high=6)
    return s.all_tokens % 3, CONTEXT, s.slots, lengths, sampled


@case("ngram:_ngram_scan_kernel")
def _(s):
    sizes = CONTEXT, 1 + s.seed, 4, 4, 16
    return Call(*histories(s), ints(SLOTS, 4, dtype=int64), 4, *sizes, grid=(s.count, 4))


@case("ngram:_ngram_finalize_kernel")
def _(s):
    matches = ints(SLOTS, 4, low=1, high=5) * (CONTEXT + 1) + ints(SLOTS, 4, low=1, high=40)
    scores = (matches * one_of(0, 1, 1, dtype=int64)[:, None]), 4
    rest = ints(SLOTS, DRAFTS, dtype=int64), CONTEXT, 4, DRAFTS, 4, 4
    return Call(*histories(s), ints(SLOTS, dtype=int64), *scores, *rest, grid=(s.count,))


@case("_scatter_num_accepted_kernel")
def _(s):
    return Call(s.with_gone, ints(s.count, high=3), ints(SLOTS), grid=(s.count,))


@case("_fill_num_accepted_kernel")
def _(s):
    return Call(s.with_gone, ints(SLOTS), 1 + s.seed, grid=(s.count,))


@case("preprocess_mamba_align_fused_kernel")
def _(s):
    state = ints(SLOTS, low=-1, high=3), s.computed, s.starts, ints(SLOTS, high=4)
    options = {"grid": (1,), "BLOCK_SIZE": 8, "MAMBA_BLOCK_SIZE": 9}
    return Call(s.with_gone, *state, ints(SLOTS), ints(SLOTS), s.count, **options)


def mamba_cache():
    """A convolution's state of 3 tokens of 8 channels, and a scan's of 32 values, in two groups."""
    states = [torch.randn(4 * SLOTS, 40), torch.randn(4 * SLOTS, 40)]
    tables = [torch.randperm(4 * SLOTS, dtype=int32).view(SLOTS, 4) for _ in states]
    sizes = torch.tensor([[160, 160], [4, 4], [8, 32], [3, 0], [0, 1], [0, 0], [0, 0]])
    options = {"grid": (6, 2, 1), "COPY_BLOCK_SIZE": 64, "CONV_STATE_DIM_FIRST": False}
    return (addresses(tables), 4, addresses(states), *sizes), options | {"watched": states + tables}


@case("precopy_mamba_align_fused_kernel")
def _(s):
    layout, options = mamba_cache()
    columns = ints(SLOTS, high=4), ints(SLOTS, low=-1, high=4), torch.zeros(SLOTS, dtype=int32)
    return Call(*columns, *layout, s.with_gone, s.count, **options)


@case("postprocess_mamba_fused_kernel")
def _(s):
    layout, options = mamba_cache()
    computed, accepted = one_of(5, BLOCK, BLOCK + 1, 2 * BLOCK, dtype=int32), one_of(1, dtype=int32)
    state = accepted, (computed - 1) // BLOCK, None, computed, None
    options |= {"block_size": BLOCK, "HAS_IDX_MAPPING": True, "PRECOMPUTED_NEW_COMPUTED": True}
    return Call(*state, *layout, accepted.clone(), s.with_gone, s.count, **options)
