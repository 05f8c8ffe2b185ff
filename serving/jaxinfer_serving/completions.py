"""OpenAI's chat and text completions, live or as a batch's line."""

from collections.abc import Sequence
from dataclasses import replace

from jaxinfer.errors import InvalidRequest
from jaxinfer.text.builder import split_prompts
from jaxinfer.text.checks import expect, refuse
from jaxinfer.text.choice import ChoiceSpec
from jaxinfer.text.pause import Pause
from jaxinfer.text.requests import ChatRequest, CompletionRequest
from jaxinfer_serving.service import Generation, Service
from jaxinfer_serving.sessions import Turn
from jaxinfer_serving.wire.errors import renaming
from jaxinfer_serving.wire.functions import LEGACY_NAMES, uses_functions, with_tools
from jaxinfer_serving.wire.replies import ChatReply, CompletionReply, FunctionReply, Json, Reply
from jaxinfer_serving.wire.requests import CHAT, ChatBody, CompletionBody, Envelope
from jaxinfer_serving.wire.turns import TurnWriter


class CompletionRoutes:
    def __init__(self, service: Service, in_batch: bool = False) -> None:
        self._service, self._in_batch = service, in_batch

    def chat(self, body: Envelope, pause: Pause) -> Generation:
        """Answer a conversation."""
        name, fields = self._check(body), body.given()
        reply = (FunctionReply if uses_functions(fields) else ChatReply)(name, body.stream_options.include_usage)
        if turn := self._begin_turn(body, reply):
            fields["messages"] = [*turn.history, *expect(fields["messages"], list, "messages")]
        with renaming(LEGACY_NAMES if uses_functions(fields) else {}):
            request = ChatRequest.from_wire(with_tools(fields), self._service.strict_fields)
            specs = self._service.pipeline.builder.chat(request, pause)
        pause()
        return self._start(body, specs, reply, turn, fields["messages"])

    def complete(self, body: Envelope, pause: Pause) -> Generation:
        """Continue or score one or more prompts."""
        reply = CompletionReply(self._check(body), body.stream_options.include_usage)
        request = CompletionRequest.from_wire(body.given(), self._service.strict_fields)
        if turn := self._begin_turn(body, reply):
            request = replace(request, prompt=self._after_history(turn, request))
        specs = self._service.pipeline.builder.completion(request, pause)
        pause()
        return self._start(body, specs, reply, turn, specs[0].request.prompt)

    def line(self, url: str, decoded: Json, pause: Pause) -> Generation:
        pause()
        decoded = {name: value for name, value in decoded.items() if name != "custom_id"}  # a bare body may have one
        model, start = (ChatBody, self.chat) if url == CHAT else (CompletionBody, self.complete)
        body = self._service.read(model, decoded)
        generation = start(body, pause)
        return generation._replace(ignored=(*body.ignored(), *generation.ignored))

    def _check(self, body: Envelope) -> str:
        """Returns the model's name."""
        body.refuse_unsupported()
        name = self._service.check_name(body.model)
        if body.stream and self._in_batch:
            raise InvalidRequest("stream must be false in a batch", "stream")
        return name

    def _begin_turn(self, body: Envelope, reply: Reply) -> Turn | None:
        if body.session_params is None:
            return None
        return self._service.sessions.begin(body.session_params, reply.id, chat=isinstance(reply, ChatReply))

    def _after_history(self, turn: Turn, request: CompletionRequest) -> list[int]:
        pipeline, (prompt, *others) = self._service.pipeline, split_prompts(request.prompt)
        if others or request.suffix:
            raise refuse("session_params", "need one prompt, and no suffix")
        new = pipeline.builder.encode(prompt, add_special=request.add_special_tokens is not False)
        return turn.after_history(new, pipeline.model.tokenizer.bos_eos.bos)

    def _start(
        self, body: Envelope, specs: Sequence[ChoiceSpec], reply: Reply, turn: Turn | None, prompt: Sequence[object]
    ) -> Generation:
        """`prompt` is what the session keeps of the request."""
        specs = self._service.adapted(specs, body)
        n = specs[0].request.params.n
        if body.best_of > n:
            raise InvalidRequest(f"best_of={body.best_of} exceeds n; raise n and choose by logprobs", "best_of")
        if turn and n > 1:
            raise refuse("session_params", "need n = 1")
        if body.return_token_ids is True:
            reply.add_token_ids([spec.request.prompt for spec in specs])
        generation = self._service.start(specs, TurnWriter(reply, turn) if turn else reply, body.stream, self._in_batch)
        if turn:
            turn.start(prompt, generation.job.abort)
        return generation
