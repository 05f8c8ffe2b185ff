"""Who holds which part of the KV cache. Plain Python: the arrays themselves are the runner's."""
