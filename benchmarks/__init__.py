"""cuquant's speed beside its peers. Run `python -m benchmarks` in a checkout; docs/speed.md has the method."""
