"""The measurements behind `siamfast bench`, which the scripts in benchmarks/ also use."""
