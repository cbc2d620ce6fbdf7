"""Speed against the peers. `python -m benchmarks --help`; docs/performance.md has the method."""
