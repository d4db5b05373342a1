"""cuquant's speed beside its peers. Run `python -m benchmarks`; README.md has the method."""
