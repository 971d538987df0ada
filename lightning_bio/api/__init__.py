"""The Python API, and the options that it shares with the command line."""
