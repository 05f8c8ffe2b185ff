"""From an image to embeddings: `framing` cuts it into views, and the `tower` reads one view at a time."""
