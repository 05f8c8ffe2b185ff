"""The protocols, apart from their transport: request bodies in, replies and errors out."""
