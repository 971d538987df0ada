"""One module per benchmark suite, each with a `run_suite(repeat_count)`, and the shared rivals."""
