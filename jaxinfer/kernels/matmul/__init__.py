"""Grouped and packed matmuls for accelerators, which the experts and the quantised dense layers share."""
