"""The few values of M on which a kernel's choice of config may depend, so that all can be compiled ahead."""

STEPS = ((16, 1), (64, 8), (256, 16), (1024, 64), (2048, 128))
"""Up to each M, the distance between buckets."""
LAST_STEP = 256


def token_bucket(m: int) -> int:
    """Round M, the number of tokens, up to its bucket.

    The buckets are every M to 16, then the multiples of 8 to 64, of 16 to 256, of 64 to 1024, of 128 to 2048,
    and then of 256. `gemmcore.nn.warm_up` compiles all that a kernel can need if its config and its estimate
    depend on M only through this function.
    """
    step = next((step for last, step in STEPS if m <= last), LAST_STEP)
    return -(-m // step) * step


def token_buckets(limit: int) -> list[int]:
    """The buckets of every M from 1 to `limit`, in ascending order. The last may be above `limit`."""
    buckets = [0]
    while buckets[-1] < limit:
        buckets.append(token_bucket(buckets[-1] + 1))
    return buckets[1:]
