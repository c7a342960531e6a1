"""Run the model for a plan."""

from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from strop.inference.cache import Cache, CacheAttention
from strop.inference.graphs import Graphs, can_replay
from strop.inference.packed import PackedDecoder, can_pack
from strop.inference.prompt_scores import score
from strop.inference.request import Request
from strop.inference.scheduler import Plan
from strop.model.model import Model


class Runner(Protocol):
    def logits(self, plan: Plan) -> Tensor:
        """The next token's logits for each of the plan's ready requests: [ready, vocabulary]. Prompts are scored."""


class TreeRunner:
    """It serves one version of the model's weights."""

    def __init__(self, model: Model, capacity: int) -> None:
        self._model = model
        self._cache = Cache(capacity)

    @cached_property
    def _fastest(self) -> Model | PackedDecoder:
        return PackedDecoder(self._model) if can_pack(self._model) else self._model

    @cached_property
    def _graphs(self) -> Graphs | None:
        return Graphs(self._model, self._cache) if can_replay(self._model) else None

    def logits(self, plan: Plan) -> Tensor:
        model, device = self._fastest, self._model.device
        attend = CacheAttention(self._cache, plan, device)
        if len(plan.tokens) == len(plan.spans) and self._graphs:  # one row a sequence: no prompt is being read
            hidden = self._graphs(plan.tokens, attend)
        else:
            hidden = model(torch.tensor(plan.tokens, device=device), attend.positions, attend)
        if plan.scored:
            score(self._model, hidden[plan.scored_rows], plan.scored)
        rows = list(dict.fromkeys(plan.ready_rows))  # replies that are equal so far share a row
        logits = model.logits(hidden[rows])
        if len(rows) == len(plan.ready_rows):
            return logits
        place = {row: index for index, row in enumerate(rows)}
        return logits[[place[row] for row in plan.ready_rows]]


class SequenceRunner:
    """For a model that cannot share prefixes: each request runs alone, on a cache of the model's own kind."""

    def __init__(self, model: Model) -> None:
        self._model: Any = model
        self._states: dict[Request, dict[str, Any]] = {}

    def logits(self, plan: Plan) -> Tensor:
        previous, self._states, rows = self._states, {}, []
        for request in plan.ready:
            state = previous.pop(request, {})
            tokens = torch.tensor(request.tokens[-1:] if state else request.tokens, device=self._model.device)
            if unscored := request.unscored:
                positions = torch.arange(len(tokens), device=tokens.device)
                hidden = self._model(tokens, positions, None)[unscored.start : unscored.stop]
                score(self._model, hidden, [(request, request.tokens[position + 1]) for position in unscored])
            logits, self._states[request] = self._model.extend(tokens, state)
            rows.append(logits)
        return torch.stack(rows) if rows else torch.empty(0, 0)
