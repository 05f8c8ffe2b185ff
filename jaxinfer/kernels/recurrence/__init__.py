"""Linear attention and Mamba-2: layers that remember a sequence in a state of fixed size."""
