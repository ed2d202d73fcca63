"""Compiling ahead for every number of tokens."""

from gemmcore.plugin import token_bucket, token_buckets


def test_every_m_rounds_up_to_one_of_few_buckets():
    buckets = token_buckets(8192)
    assert buckets == sorted({token_bucket(m) for m in range(1, 8193)}) and len(buckets) == 78
    assert all(token_bucket(m) == min(each for each in buckets if each >= m) for m in range(1, 8193))
    given = 0, 16, 17, 65, 257, 1025, 2049
    assert [token_bucket(m) for m in given] == [0, 16, 24, 80, 320, 1152, 2304]
    assert (token_buckets(0), token_buckets(17)[-2:]) == ([], [16, 24])
