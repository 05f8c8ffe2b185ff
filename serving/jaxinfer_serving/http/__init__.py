"""The Starlette app and the process that serves it."""
