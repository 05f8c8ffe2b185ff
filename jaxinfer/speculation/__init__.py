"""Who guesses a sequence's next tokens, and how many of the guesses are worth checking; see docs/speculation.md."""
