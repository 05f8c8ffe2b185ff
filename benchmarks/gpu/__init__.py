"""The command for a borrowed GPU; see `__main__`."""
