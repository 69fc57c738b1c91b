"""The inference endpoints: each parses a request, submits a job and sends the response."""

from collections.abc import Awaitable, Callable, Iterable
from email import message_from_bytes, policy
from functools import partial

import orjson
from aiohttp import web

from router.simulator import pooling
from router.simulator.adapters import LoraAdapters
from router.simulator.completions import ChatCompletionBuilder, CompletionBuilder
from router.simulator.connectors import SimulatedConnector
from router.simulator.messages import MessageBuilder, apply_vllm_preprocessing
from router.simulator.options import EngineOptions, FailureMode
from router.simulator.rank import Rank
from router.simulator.request import (
    EngineHttpError,
    Generation,
    JsonFields,
    parse_generation,
    tokenize,
)
from router.simulator.response_builder import Json, ResponseBuilder
from router.simulator.responses import ResponsesApiBuilder, ResponseStore

SendEvent = Callable[[web.Request, web.StreamResponse, bytes], Awaitable[None]]

# Set once a stream's headers are sent. After that, an error can only be sent as an event.
STREAM_KEY = web.RequestKey("stream", web.StreamResponse)
RESPONSE_BUILDER_KEY = web.RequestKey("response_builder", ResponseBuilder)
_STREAM_HEADERS = {"Content-Type": "text/event-stream; charset=utf-8"}
_DEAD_CORE_ERROR = (500, "The engine core has died.")
_QUEUE_FULL_ERROR = (503, "The request queue is full.")


def build_json_response(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


class InferenceHandlers:
    def __init__(
        self,
        options: EngineOptions,
        adapters: LoraAdapters,
        connector: SimulatedConnector,
        send: SendEvent,
    ) -> None:
        self._options = options
        self._adapters = adapters
        self._connector = connector
        self._send = send
        self._responses = ResponseStore()
        self.ranks = [Rank(options) for _ in range(options.data_parallel)]
        self.failure: FailureMode | None = None
        self.transfers_received = 0

    def build_routes(self) -> list[web.RouteDef]:
        generate, render, pool = self._handle_generation, self._handle_render, self._handle_pooling
        embed = partial(pool, pooling.compute_embeddings, ["input"])
        rerank = partial(pool, pooling.rerank_documents, ["query", "documents"])
        score = partial(pool, pooling.score_documents, ["queries", "documents"])
        return [
            web.post("/v1/chat/completions", partial(generate, ChatCompletionBuilder)),
            web.post("/v1/chat/completions/render", partial(render, ChatCompletionBuilder)),
            web.post("/v1/responses/render", partial(render, ResponsesApiBuilder)),
            web.post("/tokenize", self._handle_tokenize),
            web.post("/detokenize", self._handle_detokenize),
            web.post("/v1/completions", partial(generate, CompletionBuilder)),
            web.post("/v1/responses", partial(generate, ResponsesApiBuilder)),
            web.post("/v1/messages", partial(generate, MessageBuilder)),
            web.post("/v1/messages/count_tokens", self._handle_count_tokens),
            web.get("/v1/responses/{id}", self._handle_get_response),
            web.delete("/v1/responses/{id}", self._handle_delete_response),
            web.post("/v1/embeddings", embed),
            web.post("/pooling", embed),
            web.post("/classify", partial(pool, pooling.classify_input, ["input"])),
            *(web.post(f"{version}/rerank", rerank) for version in ("", "/v1", "/v2")),
            *(web.post(f"{version}/score", score) for version in ("", "/v1")),
            web.post("/v1/audio/{task:transcriptions|translations}", self._handle_transcription),
        ]

    def set_failure(self, failure: FailureMode | None) -> None:
        self.failure = failure
        for rank in self.ranks:
            rank.set_paused(failure in ("wedge", "sleep", "sigterm"))
            if failure == "dead-core":
                for handle in rank.requests:
                    handle.error = EngineHttpError(*_DEAD_CORE_ERROR)
                    handle.changed.set()

    async def _handle_generation(
        self, builder_type: type[ResponseBuilder], request: web.Request
    ) -> web.StreamResponse:
        fields = JsonFields.parse(await request.read())
        generation = self._parse_request(builder_type, fields)
        index = self._admit_request(request, generation)
        rank, transfer = self.ranks[index], self._connector.plan_transfer(fields, generation, index)
        store = fields.get_optional("store", bool) is not False
        if self._options.flavor != "sglang" and self.failure == "overload":
            # Only vLLM checks its queue before it starts a stream.
            raise EngineHttpError(*_QUEUE_FULL_ERROR)
        if generation.stream:
            # As in vLLM, the headers are sent before the prefill and do not indicate success.
            request[STREAM_KEY] = web.StreamResponse(headers=_STREAM_HEADERS)
            await request[STREAM_KEY].prepare(request)
        with rank.open_job(generation) as handle:
            job = handle.job
            builder = request[RESPONSE_BUILDER_KEY] = builder_type(
                generation, job, self._options.name
            )
            await self._send_events(request, builder.build_initial_events())
            self._raise_if_failing()
            if transfer.receive:
                job.transferred = True
                await transfer.receive()
                self.transfers_received += 1
            rank.submit(job)
            await handle.wait_for_tokens(1)
            extra_fields = await transfer.publish() if transfer.publish else {}
            await self._send_events(request, builder.build_opening_events())
            start, end = 0, 1
            while start < job.output_tokens:
                await handle.wait_for_tokens(end)
                await self._send_events(request, builder.build_delta_events(start, end))
                start, end = end, min(job.output_tokens, end + job.interval)
        if store and isinstance(builder, ResponsesApiBuilder):
            self._responses.add(builder)
        await self._send_events(request, builder.build_closing_events())
        if generation.stream:
            return request[STREAM_KEY]
        return build_json_response({**builder.build_body(), **extra_fields})

    async def _send_events(self, request: web.Request, events: Iterable[bytes]) -> None:
        """Send `events` if the request is streaming."""
        if STREAM_KEY in request:
            for event in events:
                await self._send(request, request[STREAM_KEY], event)

    def _parse_request(self, builder_type: type[ResponseBuilder], fields: JsonFields) -> Generation:
        model, adapter = self._resolve_model(fields)
        is_sglang, default_tokens = self._options.flavor == "sglang", self._options.output_tokens
        if builder_type is MessageBuilder:
            fields.get_required("max_tokens", int)
            fields = fields if is_sglang else apply_vllm_preprocessing(fields)
        prompt = builder_type.build_prompt(fields)
        if builder_type is ResponsesApiBuilder:
            if previous_id := fields.get_optional("previous_response_id", str):
                prompt = self._responses.get(previous_id).conversation + prompt
            if is_sglang:
                adapter = None  # SGLang accepts an adapter name here, but ignores it.
                if not prompt.endswith(b"|>\n"):
                    prompt += b"\n<|assistant|>\n"  # SGLang does not continue a partial message.
        if builder_type is ChatCompletionBuilder and not is_sglang:
            new_turn = fields.get_optional("add_generation_prompt", bool) is not False
            if new_turn and fields.get_flag("continue_final_message"):
                message = "`continue_final_message` needs `add_generation_prompt: false`."
                raise EngineHttpError(400, message)
        if builder_type is CompletionBuilder and "max_tokens" not in fields.data:
            fields = JsonFields({**fields.data, "max_tokens": default_tokens})
        base, limit_fields = (
            Generation(model, prompt, adapter=adapter),
            builder_type.OUTPUT_LIMIT_FIELDS,
        )
        return parse_generation(fields, base, limit_fields, default_tokens, is_sglang)

    async def _handle_render(
        self, builder_type: type[ResponseBuilder], request: web.Request
    ) -> web.Response:
        generation = self._parse_request(builder_type, JsonFields.parse(await request.read()))
        body: dict[str, object] = {"model": generation.model, "stream": generation.stream}
        body["token_ids"] = tokenize(generation.prompt)
        body["sampling_params"] = {"max_tokens": generation.output_tokens}
        return build_json_response(body)

    async def _handle_tokenize(self, request: web.Request) -> web.Response:
        fields = JsonFields.parse(await request.read())
        self._resolve_model(fields)
        builder_type = ChatCompletionBuilder if "messages" in fields.data else CompletionBuilder
        tokens, limit = tokenize(builder_type.build_prompt(fields)), self._options.max_model_len
        return build_json_response({"count": len(tokens), "max_model_len": limit, "tokens": tokens})

    async def _handle_detokenize(self, request: web.Request) -> web.Response:
        fields = JsonFields.parse(await request.read())
        self._resolve_model(fields)
        text = fields.get_prompt_bytes("tokens").replace(b"\0", b"")
        return build_json_response({"prompt": text.decode(errors="replace")})

    async def _handle_count_tokens(self, request: web.Request) -> web.Response:
        fields = JsonFields.parse(await request.read())
        generation = Generation(self._resolve_model(fields)[0], MessageBuilder.build_prompt(fields))
        return build_json_response({"input_tokens": generation.prompt_tokens})

    async def _handle_get_response(self, request: web.Request) -> web.Response:
        return build_json_response(self._responses.get(request.match_info["id"]).build_body())

    async def _handle_delete_response(self, request: web.Request) -> web.Response:
        response_id = request.match_info["id"]
        self._responses.delete(response_id)
        return build_json_response({"id": response_id, "object": "response", "deleted": True})

    async def _handle_pooling(
        self, task: Callable[[JsonFields], Json], input_fields: list[str], request: web.Request
    ) -> web.Response:
        fields = JsonFields.parse(await request.read())
        model, adapter = self._resolve_model(fields)
        body = {"model": model, **task(fields)}
        prompt = b"".join(map(fields.get_prompt_bytes, input_fields))
        await self._run_job(request, Generation(model, prompt, adapter=adapter))
        return build_json_response(body)

    async def _handle_transcription(self, request: web.Request) -> web.Response:
        form = await _read_form(request)
        audio = form.pop("file", None)
        if audio is None:
            raise EngineHttpError(400, "`file` is required, in a multipart form.", "file")
        fields = JsonFields({name: value.decode(errors="replace") for name, value in form.items()})
        generation = Generation(self._resolve_model(fields)[0], b"", self._options.output_tokens)
        await self._run_job(request, generation)
        text = generation.get_output_text(0, generation.output_tokens)
        if fields.get_optional("response_format", str) == "text":
            return web.Response(text=text)
        seconds = len(audio) // 32_000  # as 16-bit samples at 16 kHz
        return build_json_response(
            {"text": text, "usage": {"type": "duration", "seconds": seconds}}
        )

    def _resolve_model(self, fields: JsonFields) -> tuple[str, str | None]:
        """Return the model name for the response, and the adapter that the request selects."""
        base_model = self._options.model
        model = fields.get_optional("model", str) or base_model
        if self._options.flavor == "sglang":  # Any name without an adapter means the base model.
            suffix = model.removeprefix(base_model).partition(":")[2].strip()
            adapter = suffix or fields.get_optional("lora_path", str)
            if adapter:
                self._adapters.ensure_loaded(adapter)
            return model, adapter
        if model != base_model and model not in self._adapters:
            printable_name = model.encode(errors="replace").decode()
            raise EngineHttpError(404, f"The model `{printable_name}` does not exist.", "model")
        return model, None if model == base_model else model

    async def _run_job(self, request: web.Request, generation: Generation) -> None:
        rank = self.ranks[self._admit_request(request, generation)]
        self._raise_if_failing()
        with rank.open_job(generation) as handle:
            rank.submit(handle.job)
            await handle.wait_for_tokens(generation.output_tokens)

    def _raise_if_failing(self) -> None:
        if self.failure == "dead-core":
            raise EngineHttpError(*_DEAD_CORE_ERROR)
        if self.failure == "overload":
            raise EngineHttpError(*_QUEUE_FULL_ERROR)

    def _admit_request(self, request: web.Request, generation: Generation) -> int:
        """Check the context length, and return the index of the data-parallel rank to use."""
        limit = self._options.max_model_len
        if (tokens := generation.prompt_tokens + generation.output_tokens) > limit:
            message = f"This model's maximum context length is {limit} tokens, not {tokens}."
            raise EngineHttpError(400, message, "input_tokens")
        requested_rank = request.headers.get("X-data-parallel-rank")
        if requested_rank is None:
            loads = [rank.batch.waiting_count + rank.batch.running_count for rank in self.ranks]
            return loads.index(min(loads))
        if requested_rank not in map(str, range(len(self.ranks))):
            raise EngineHttpError(400, f"The data-parallel rank must be below {len(self.ranks)}.")
        return int(requested_rank)


async def _read_form(request: web.Request) -> dict[str, bytes]:
    head = f"Content-Type: {request.headers.get('Content-Type', '')}\r\n\r\n"
    body = await request.read()
    form = message_from_bytes(head.encode(errors="replace") + body, policy=policy.HTTP)
    return {
        str(part.get_param("name", header="content-disposition")): payload
        for part in form.iter_parts()
        if isinstance(payload := part.get_payload(decode=True), bytes)
    }
