"""Reading tabular files: locating the table, parsing its cells and encoding them as features."""
