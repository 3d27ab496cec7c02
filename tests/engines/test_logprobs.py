import pytest

from okazu.engines.wire import token_logprob


@pytest.mark.parametrize(("given", "read"), [(None, -9999), (-1e30, -9999), (-0.5, -0.5), (0, 0)])
def test_a_logprob_that_is_null_or_too_low_is_openais_lowest(given, read):
    entry = {"token": "a", "logprob": given, "bytes": [97]}
    found = token_logprob(entry | {"top_logprobs": [entry]}, 1)
    assert [each.logprob for each in (found, *found.alternatives)] == [read, read]
