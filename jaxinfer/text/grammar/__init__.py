"""Constrained output: an output format becomes a Lark grammar, which llguidance turns into a mask for each token."""
