"""JSONL files of requests, answered so that a killed job can go on where it stopped."""
