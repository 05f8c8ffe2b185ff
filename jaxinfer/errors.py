"""The errors that front ends tell apart. The two that are a `ValueError` are the user's mistakes."""


class InvalidRequest(ValueError):
    """A request that cannot be honoured. `param` names the field at fault and `code` is OpenAI's, where one fits."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class InvalidOption(ValueError):
    """An engine option that does not suit the model or the devices."""


class Overloaded(RuntimeError):
    """The queue is full. The same request may succeed later."""


class EngineError(RuntimeError):
    """Generation failed through no fault of the request, or the engine is closed."""
