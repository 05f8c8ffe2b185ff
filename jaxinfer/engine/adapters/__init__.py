"""Many LoRA adapters in one batch: where their slots lie, which adapter has which, and their names."""
