"""The workbench beside its peers. `python -m benchmarks [PART ...]` prints the tables of docs/performance.md."""
