from tests.convert.mock_bucket import store  # noqa: F401
