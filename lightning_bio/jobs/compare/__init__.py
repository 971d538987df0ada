"""`compare`: tuning and cross-validating several models on the same splits."""
