"""The `lightning-bio` program: parsing and printing."""
