"""The LoRA adapters that an engine lists, and the endpoints that load and unload them.

No weights are read. An absolute path must exist; any other is treated as a Hugging Face ID.
"""

import asyncio
import os
from collections.abc import Sequence
from functools import partial

from aiohttp import web

from router.simulator.options import EngineOptions
from router.simulator.rank import Rank
from router.simulator.request import EngineHttpError, JsonFields


class LoraAdapters(set[str]):
    def __init__(self, options: EngineOptions) -> None:
        super().__init__(options.adapters)
        self.paths = {name: name for name in self}
        """The path of every adapter that was ever loaded, by name."""
        self._base_model = options.model
        self._is_sglang = options.flavor == "sglang"
        self._update_lock = asyncio.Lock()

    def build_routes(self, ranks: Sequence[Rank]) -> list[web.RouteDef]:
        if self._is_sglang:
            return [
                web.post("/load_lora_adapter", self._handle_sglang_load),
                web.post("/unload_lora_adapter", partial(self._handle_sglang_unload, ranks)),
            ]
        return [
            web.post("/v1/load_lora_adapter", self._handle_vllm_load),
            web.post("/v1/unload_lora_adapter", self._handle_vllm_unload),
        ]

    def ensure_loaded(self, name: str) -> None:
        """Reload `name` for a request, as SGLang does even after an explicit unload."""
        if name not in self and name not in self.paths:
            raise EngineHttpError(400, f"Got LoRA adapter that has never been loaded: {name!r}")
        self.add(name)

    def _try_load(self, name: str, path: str) -> bool:
        if os.path.isabs(path) and not os.path.exists(path):
            return False
        self.add(name)
        self.paths[name] = path
        return True

    async def _handle_vllm_load(self, request: web.Request) -> web.Response:
        fields = JsonFields.parse(await request.read())
        name, path = (
            _require_printable(fields, "lora_name"),
            _require_printable(fields, "lora_path"),
        )
        if name == self._base_model:
            raise EngineHttpError(
                400, f"The lora adapter {name!r} conflicts with a served base model."
            )
        if name in self and not fields.get_flag("load_inplace"):
            raise EngineHttpError(400, f"The lora adapter {name!r} has already been loaded.")
        if not self._try_load(name, path):
            # vLLM hides the paths in its errors.
            raise EngineHttpError(404, f"Loading lora {name} failed: No adapter found for <path>")
        return web.Response(text=f"Success: LoRA adapter {name!r} added successfully.")

    async def _handle_vllm_unload(self, request: web.Request) -> web.Response:
        """Unload at once. Running requests continue, since vLLM reloads from each one's path."""
        name = _require_printable(JsonFields.parse(await request.read()), "lora_name")
        if name not in self:
            raise EngineHttpError(404, f"The lora adapter {name!r} cannot be found.")
        self.remove(name)
        return web.Response(text=f"Success: LoRA adapter {name!r} removed successfully.")

    async def _handle_sglang_load(self, request: web.Request) -> web.Response:
        fields = JsonFields.parse(await request.read())
        name, path = (
            _require_printable(fields, "lora_name"),
            _require_printable(fields, "lora_path"),
        )
        async with self._update_lock:
            if name in self:
                return self._build_sglang_response(
                    f"Failed to load {name} because it is already loaded"
                )
            return self._build_sglang_response(
                "" if self._try_load(name, path) else f"No adapter is at {path}"
            )

    async def _handle_sglang_unload(
        self, ranks: Sequence[Rank], request: web.Request
    ) -> web.Response:
        """Unlist the adapter at once, and respond when its running requests have finished."""
        name = _require_printable(JsonFields.parse(await request.read()), "lora_name")
        async with self._update_lock:
            if name not in self:
                return self._build_sglang_response(f"LoRA with name {name} does not exist.")
            self.remove(name)
            for handle in [handle for rank in ranks for handle in rank.requests]:
                if handle.adapter == name:
                    await handle.ended.wait()
            return self._build_sglang_response("")

    def _build_sglang_response(self, error: str) -> web.Response:
        loaded = {name: self.paths.get(name, name) for name in self}
        body = {"success": not error, "error_message": error, "loaded_adapters": loaded}
        return web.json_response(body, status=400 if error else 200)


def _require_printable(fields: JsonFields, name: str) -> str:
    text = fields.get_required(name, str)
    if not (text and text.isprintable()):
        raise EngineHttpError(400, f"`{name}` must be printable, and not empty.", name)
    return text
