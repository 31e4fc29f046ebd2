"""Helpers that the tests, the benchmarks, `siamfast demo` and `siamfast bench` share."""
