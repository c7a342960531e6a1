"""vLLM's routes for weights that a trainer broadcasts."""

from typing import Annotated, Literal, Self

from fastapi import APIRouter
from pydantic import Field, model_validator

from strop.server.body import Body
from strop.server.service import Service

MAX_MEMBERS = 2**14


class Invitation(Body):
    unsupported = dict.fromkeys(["master_address", "master_port", "packed"])  # meeting at an address needs pickles

    nccl_unique_id_b64: str = Field(max_length=1024)
    rank_offset: int = Field(ge=1)
    world_size: int = Field(le=MAX_MEMBERS)

    @model_validator(mode="after")
    def _a_member(self) -> Self:
        if self.rank_offset >= self.world_size:
            raise ValueError("rank_offset must be less than world_size")
        return self


class Join(Body):
    init_info: Invitation


class Layout(Body):
    """The tensors that are about to come, in order."""

    names: list[str]
    dtype_names: list[Literal["float32", "bfloat16", "float16"]]
    shapes: list[Annotated[list[int], Field(max_length=8)]]

    @model_validator(mode="after")
    def _equally_long(self) -> Self:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise ValueError("names, dtype_names and shapes must be equally long")
        return self


class Update(Body):
    update_info: Layout


class Finish(Body):
    weight_version: str | None = Field(None, max_length=256)


def broadcast_routes(service: Service) -> APIRouter:
    router, loader = APIRouter(tags=["Weights"]), service.loader

    @router.get("/get_world_size")
    async def get_world_size() -> dict[str, int]:
        """The members that this server adds to a broadcast."""
        return {"world_size": 1}

    @router.post("/init_weight_transfer_engine")
    async def init_weight_transfer_engine(body: Join) -> dict[str, str]:
        """Join a trainer's group, in place of any before it. This answers when all its members have joined."""
        info = body.init_info
        await service.change(loader.join(info.nccl_unique_id_b64, info.rank_offset, info.world_size))
        return {"message": "Weight transfer initialized"}

    @router.post("/start_weight_update")
    async def start_weight_update() -> dict[str, str]:
        """Forget the tensors of any update that was not finished."""
        loader.begin()
        return {"message": "Weight update started"}

    @router.post("/update_weights")
    async def update_weights(body: Update) -> dict[str, str]:
        """Receive these tensors, and hold them beside the weights that are served."""
        info = body.update_info
        await service.change(loader.receive(list(zip(info.names, info.dtype_names, info.shapes, strict=True))))
        return {"message": "Weights updated"}

    @router.post("/finish_weight_update")
    async def finish_weight_update(body: Finish | None = None) -> dict[str, str]:
        """Serve the tensors that came, if they are all of the model's."""
        await service.change(service.take(loader.received()))
        if body and body.weight_version is not None:
            await service.set_version(body.weight_version)
        return {"message": "Weight update finished"}

    return router
