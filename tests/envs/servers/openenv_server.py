"""OpenEnv servers for each kind of action, on one port. This runs in the interpreter that has `openenv`."""

import os
import runpy
import sys
import time
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from fastmcp.utilities.types import Image
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Move(Action):
    """Walk along a line."""

    distance: int


class Place(Observation):
    position: int
    goal: int


class Walk(Environment):
    def reset(self, seed=None):
        self.position = 0
        return Place(position=0, goal=3, metadata={"hint": "secret"})

    def step(self, action):
        if action.distance == 97:
            time.sleep(2)
        if action.distance == 98:
            raise RuntimeError("Out of order")
        if action.distance == 99:
            os._exit(1)
        self.position += action.distance
        return Place(
            position=self.position, goal=3, reward=1.0 if self.position == 3 else 0.25, done=self.position == 3
        )

    @property
    def state(self):
        return State()


class Shout(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        tools = FastMCP("shout")

        @tools.tool
        def shout(text: str) -> str:
            """Say it loudly."""
            return text.upper()

        @tools.tool
        def photo(path: str):
            return ["A photo:", Image(path)]

        super().__init__(tools)

    def reset(self, seed=None):
        return Observation(metadata={"task": "Shout."})

    async def step_async(self, action):
        seen = await super().step_async(action)
        seen.reward = float(isinstance(action, CallToolAction) and not seen.error)
        return seen

    def _step_impl(self, action):
        raise ValueError("Only tools")

    @property
    def state(self):
        return State()


app = FastAPI()
app.mount("/guess", runpy.run_path(str(Path(__file__).parents[3] / "examples/agents/guess_server.py"))["app"])
app.mount("/walk", create_app(Walk, Move, Place))  # by default, one session at a time
app.mount("/shout", create_app(Shout, CallToolAction, CallToolObservation, max_concurrent_envs=4))
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
