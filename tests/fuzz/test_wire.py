"""The fuzzer's checks on a seeded sample, so that they run with every change."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.fuzz.wire import examples, feed

EXAMPLES = examples()


def test_every_example_is_taken():
    assert all(map(feed, EXAMPLES))


@settings(max_examples=1500)
@given(st.sampled_from(EXAMPLES), st.floats(0, 1), st.integers(0, 3), st.binary(max_size=3))
def test_garbled_input_is_taken_or_refused_and_raises_nothing_else(example, share, length, noise):
    at = 1 + int(share * (len(example) - 1))
    assert feed(example[:at] + noise + example[at + length :]) in (True, False)
