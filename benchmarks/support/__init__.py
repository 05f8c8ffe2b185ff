"""What several benchmarks and tests share. Nothing here is run by itself."""
