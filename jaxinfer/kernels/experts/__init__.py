"""The expert matmul, one file a back end."""
