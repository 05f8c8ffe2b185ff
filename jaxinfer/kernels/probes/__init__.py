"""One operation at one shape, on random inputs, beside a reference in plain float32.

The start-up check, `jaxinfer doctor` and the tuner all run these.
"""
