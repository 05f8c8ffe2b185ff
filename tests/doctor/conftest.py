from tests.engine.machines import machine  # noqa: F401
