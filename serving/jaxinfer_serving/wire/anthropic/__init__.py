"""Anthropic's Messages protocol: its request as a conversation, and output as its blocks and events."""
