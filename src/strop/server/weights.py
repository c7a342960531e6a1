"""vLLM's routes for new weights."""

from typing import Literal

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from pydantic import Field

from strop.server.body import Body
from strop.server.errors import ApiError
from strop.server.service import PauseMode, Service


class ReloadArguments(Body):
    weights_path: str = Field(min_length=1, max_length=4096)
    """A folder on the server or an object store's URL, with safetensors files under Hugging Face's weight names."""


class Reload(Body):  # type: ignore[no-redef]  # the __init__ that mypy makes up has a **kwargs of its own
    method: Literal["reload_weights"]
    kwargs: ReloadArguments


class NewVersion(Body):
    new_version: str = Field(max_length=256, coerce_numbers_to_str=True)


class AdapterName(Body):
    lora_name: str = Field(min_length=1, max_length=256)


class LoadAdapter(AdapterName):
    lora_path: str = Field(min_length=1, max_length=4096)
    """A folder on the server or an object store's URL, with an adapter in PEFT's format."""


def weight_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["Weights"])

    @router.post("/pause")
    async def pause(mode: PauseMode = "abort", clear_cache: bool = True) -> dict[str, str]:
        """Hold new requests. Those in flight are ended (`abort`), finished (`wait`) or frozen (`keep`).

        `clear_cache` makes no difference: new weights always empty the cache.
        """
        await service.pause(mode)
        return {"status": "paused"}

    @router.post("/resume")
    async def resume() -> dict[str, str]:
        service.resume()
        return {"status": "resumed"}

    @router.get("/is_paused")
    async def is_paused() -> dict[str, bool]:
        return {"is_paused": service.paused}

    @router.post("/collective_rpc")
    async def reload_weights(body: Reload) -> dict[str, list[None]]:
        """Replace the weights. If the new ones cannot be used, the old ones stay."""

        async def reload() -> None:
            await service.take(await service.loader.weights(body.kwargs.weights_path))

        await service.change(reload())
        return {"results": [None]}

    @router.post("/update_weight_version")
    async def update_weight_version(body: NewVersion) -> dict[str, bool | str]:
        """Set the version that tokens carry from now on."""
        await service.set_version(body.new_version)
        return {"success": True, "new_version": body.new_version}

    @router.get("/weight_info")
    async def weight_info() -> dict[str, str]:
        return {"weight_version": service.version}

    @router.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
    async def load_lora_adapter(body: LoadAdapter) -> str:
        """Apply this adapter to every request, in place of any before it. If it cannot be used, nothing changes."""

        async def load() -> None:
            await service.take(*await service.loader.adapter(body.lora_path), body.lora_name)

        await service.change(load())
        return f"Success: LoRA adapter '{body.lora_name}' added successfully."

    @router.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
    async def unload_lora_adapter(body: AdapterName) -> str:
        """Serve the model without its adapter."""

        async def unload() -> None:
            if body.lora_name != service.adapter:
                raise ApiError(404, f'The adapter "{body.lora_name}" is not loaded.', "lora_name")
            await service.take({}, lora_scale=0)

        await service.change(unload())
        return f"Success: LoRA adapter '{body.lora_name}' removed successfully."

    return router
