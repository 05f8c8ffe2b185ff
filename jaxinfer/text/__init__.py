"""Everything between messages or prompts and the engine's token ids. Start at `pipeline.py`."""
