"""The routes of Anthropic's Messages protocol."""

from jaxinfer.errors import InvalidRequest
from jaxinfer.text.pause import Pause
from jaxinfer.text.requests import ChatRequest
from jaxinfer_serving.http.routing import Operation, Router, WithIgnored
from jaxinfer_serving.service import Generation, Service
from jaxinfer_serving.wire.anthropic.body import MESSAGES, OWN_NAMES, MessageRequest, TokenCountRequest
from jaxinfer_serving.wire.anthropic.errors import ANTHROPIC_ERRORS
from jaxinfer_serving.wire.anthropic.reply import Asked, MessageReply
from jaxinfer_serving.wire.errors import renaming


def operations(router: Router, service: Service) -> list[Operation]:
    routes = MessageRoutes(service)
    return [
        router.generating(MESSAGES, MessageRequest, routes.create, errors=ANTHROPIC_ERRORS),
        router.computing(f"{MESSAGES}/count_tokens", TokenCountRequest, routes.count_tokens, errors=ANTHROPIC_ERRORS),
    ]


class MessageRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service

    def create(self, body: MessageRequest, pause: Pause) -> Generation:
        """Answer a conversation, in Anthropic's Messages protocol."""
        name = self._service.check_name(body.model)
        with renaming(OWN_NAMES):
            request = self._chat(body, max(body.max_tokens, 1))
            try:
                specs = self._service.adapted(self._service.pipeline.builder.chat(request, pause), body)
                prompt_tokens = len(specs[0].request.prompt)
                asked = Asked(name, prompt_tokens, body.stop_sequences or (), body.thinks, body.max_tokens > 0)
                pause()
                return self._service.start(specs, MessageReply(asked), body.stream)
            except InvalidRequest as error:
                if error.code != "context_length_exceeded":
                    raise
                raise self._too_long(request, pause) from None

    def count_tokens(self, body: TokenCountRequest, pause: Pause) -> WithIgnored:
        """The length of a Messages request's prompt, even one that is too long."""
        self._service.check_name(body.model)
        with renaming(OWN_NAMES):
            length, dropped = self._service.pipeline.builder.count_tokens(self._chat(body), pause)
        self._service.ignored_fields.log(list(dropped))
        return WithIgnored({"input_tokens": length}, list(dropped))

    def _chat(self, body: TokenCountRequest, max_tokens: int | None = None) -> ChatRequest:
        model_reasons = self._service.pipeline.model.reasoning_format is not None
        return body.chat(model_reasons, self._service.strict_fields, max_tokens)

    def _too_long(self, request: ChatRequest, pause: Pause) -> InvalidRequest:
        """Clients look for these very words, and then shorten their history."""
        pipeline = self._service.pipeline
        length, _ = pipeline.builder.count_tokens(request, pause)
        return InvalidRequest(f"prompt is too long: {length} tokens > {pipeline.engine.max_model_len - 1} maximum")
