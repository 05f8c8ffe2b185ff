"""How the configs of vision towers read, and how their tensors are named. Several families share each."""
