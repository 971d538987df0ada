"""Engines, which run many training steps in one call, and the choice between them."""
