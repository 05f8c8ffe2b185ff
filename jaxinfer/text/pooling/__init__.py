"""Embeddings, reranking and scoring: requests that read a vector from a prompt, and generate nothing."""
