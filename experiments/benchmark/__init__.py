"""Times jaxmdp beside its peers. Run `python -m experiments.benchmark --help`."""
