"""Training groups in other processes."""
