"""Paged attention, one file a back end."""
