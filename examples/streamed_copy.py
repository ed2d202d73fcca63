"""Multiplies activations while they are still being copied from the host. Needs a GPU."""

import statistics
import time
from collections.abc import Callable

import torch

import gemmcore
from gemmcore import GemmSpec, Ready

M, N, K = 16384, 12288, 4096
CHUNK_ROWS = 1024


def main() -> None:
    on_host = torch.randn(M, K, dtype=torch.bfloat16).pin_memory()
    one = torch.ones(1, dtype=torch.int32).pin_memory()
    x = torch.empty_like(on_host, device="cuda")
    weight = gemmcore.prepare(torch.randn(N, K, dtype=torch.bfloat16, device="cuda"))
    flags = torch.empty(M // CHUNK_ROWS, dtype=torch.int32, device="cuda")
    copier = torch.cuda.Stream()

    def one_after_the_other() -> torch.Tensor:
        return gemmcore.linear(x.copy_(on_host, non_blocking=True), weight)

    def overlapped() -> torch.Tensor:
        flags.zero_()
        copier.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(copier):
            for to, chunk, flag in zip(
                x.split(CHUNK_ROWS), on_host.split(CHUNK_ROWS), flags.split(1), strict=True
            ):
                to.copy_(chunk, non_blocking=True)
                flag.copy_(one, non_blocking=True)
        return gemmcore.run(GemmSpec(x, weight, ready=Ready(flags, CHUNK_ROWS)))

    def milliseconds(way: Callable[[], torch.Tensor]) -> float:
        x.fill_(torch.nan)
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = way()
        torch.cuda.synchronize()
        elapsed = time.perf_counter() - start
        torch.testing.assert_close(result, wanted, rtol=0.01, atol=0.01)
        return 1e3 * elapsed

    wanted = one_after_the_other()
    samples = [(milliseconds(one_after_the_other), milliseconds(overlapped)) for _ in range(10)]
    apart, together = map(statistics.median, zip(*samples[1:], strict=True))
    print(f"{M}×{N}×{K} on {torch.cuda.get_device_name()}")
    print(f"one after the other {apart:.2f} ms, overlapped {together:.2f} ms: {apart / together:.2f}×")


if __name__ == "__main__":
    main()
