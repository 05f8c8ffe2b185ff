"""Quantised weights. Every format, and rounding at load, gives a lazy `Quantized`; a device holds it as a `Packed`."""
