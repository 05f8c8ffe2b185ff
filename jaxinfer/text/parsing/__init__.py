"""Finding stop strings, reasoning and tool calls in text that arrives a piece at a time."""
