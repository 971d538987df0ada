"""Running `fit`, `sweep`, `search` and `compare`: planning, training and storing their networks."""
