"""The peers' side of each area of the benchmarks."""
