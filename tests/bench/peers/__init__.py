"""Adapters for the peer job runners, each with the fastest tuning that was found."""
