"""Meshes, and several hosts in lock-step."""
