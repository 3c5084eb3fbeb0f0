"""A module for each benchmark. docs/internals/benchmarks.md says how to add one."""
