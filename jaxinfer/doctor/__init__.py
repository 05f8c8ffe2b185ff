"""`jaxinfer doctor`: is this machine ready, are the kernels right on it, and how fast are they?"""
