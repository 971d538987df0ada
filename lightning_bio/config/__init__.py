"""Parsing configs, and building their models, DataModules and Trainers."""
