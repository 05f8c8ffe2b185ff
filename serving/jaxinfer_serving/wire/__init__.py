"""The OpenAI protocol, apart from its transport: request bodies in, replies and errors out."""
