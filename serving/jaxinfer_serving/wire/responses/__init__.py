"""OpenAI's Responses protocol: its request as a conversation, and output as its items and events."""
