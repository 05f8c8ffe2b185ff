"""Constrained output: a request's demand becomes a Lark grammar, which llguidance turns into a mask for each token."""
