"""Training of single networks and of populations."""
