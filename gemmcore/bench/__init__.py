"""Benchmarks, behind `gemmcore bench`. docs/performance.md gives the method."""
