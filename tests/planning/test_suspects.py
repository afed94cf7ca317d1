"""Who is blamed when a stage dies."""

from hypothesis import given
from hypothesis import strategies as st

from p2p.planning.suspects import MAX_FIRST_TRIALS, TRIAL_TOKENS, Suspects


def run(tokens, fatal_at):
    """Step the requests together, or alone when on trial. Returns those blamed, and the deaths."""
    suspects, tokens, blamed, deaths = Suspects(), dict(tokens), [], 0
    while tokens:
        while suspects.on_trial and suspects.review(tokens.get(suspects.on_trial)):
            pass
        step = [suspects.on_trial] if suspects.on_trial else list(tokens)
        if any(tokens[id_] >= fatal_at.get(id_, 99) for id_ in step):
            deaths += 1
            if culprit := suspects.stages_died({1}, {id_: tokens[id_] for id_ in step}):
                blamed.append(culprit)
                del tokens[culprit]
        else:
            tokens |= {id_: tokens[id_] + 1 for id_ in step}
            tokens = {id_: count for id_, count in tokens.items() if count < 12}
    return blamed, deaths


@given(st.lists(st.integers(0, 5), min_size=1, max_size=100), st.data())
def test_exactly_the_requests_that_kill_a_stage_are_blamed(counts, data):
    tokens = {f"request {number}": count for number, count in enumerate(counts)}
    killers = st.dictionaries(st.sampled_from(list(tokens)), st.integers(0, 11), max_size=3)
    fatal_at = data.draw(killers)
    blamed, deaths = run(tokens, fatal_at)
    assert sorted(blamed) == sorted(fatal_at)
    assert deaths <= len(fatal_at) * (2 if len(tokens) <= MAX_FIRST_TRIALS else 3)


def test_a_new_request_is_found_at_the_second_death_among_any_number_that_decode():
    tokens = {f"request {number}": 3 for number in range(1000)} | {"new": 0}
    assert run(tokens, {"new": 0}) == (["new"], 2)


def test_a_request_that_got_further_between_two_deaths_is_not_blamed():
    suspects = Suspects()
    for death in range(5):
        assert suspects.stages_died({1}, {"only": death * TRIAL_TOKENS}) is None


def test_deaths_of_different_stages_do_not_add_up():
    suspects = Suspects()
    assert suspects.stages_died({1}, {"only": 0}) is None
    assert suspects.stages_died({2}, {"only": 0}) is None
    assert suspects.stages_died({2}, {"only": 0}) == "only"
