"""The memory model: estimate a run's peak, and size the settings that the user left unset so that it fits."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from strop.commands.config import Config
from strop.core.errors import UsageError
from strop.model.device import DeviceMemory, compute_dtype, device_memory, has_address_limit
from strop.model.files import SHARD_BYTES, fits_one_file
from strop.model.hub import locate
from strop.model.quantization import BYTES_PER_WEIGHT
from strop.model.shape import ModelShape, read_shape
from strop.trainer.gradient import CHUNK_LOGITS, KEPT_CHUNKS

log = logging.getLogger("strop")

GIB = 2**30
LIBRARY_BYTES = 0.47 * GIB  # Python and torch on a CPU. On a GPU, the libraries' workspaces and the graphs take as much
QUANTIZER_BYTES = 0.15 * GIB  # importing bitsandbytes
USABLE = {"cpu": 0.8, "mps": 0.9, "cuda": 0.92}  # the rest is for other programs, and for fragmentation
SHARED_GPU_CACHE = 0.2  # of the free memory, beside a trainer in another process
ASSUMED_PROMPT_TOKENS = 512  # for a process that does not see the tasks
MIN_MICROBATCH = 384  # activation checkpointing is faster than micro-batches of fewer tokens
MAX_GPU_MICROBATCH, MAX_GPU_CHUNK_LOGITS = 16_384, 2**28  # guesses, not yet tuned on a GPU
# On a CPU, a user who sets `lora.quantize` or bfloat16 precision is short of memory, so these are capped too.
SMALL_ACTIVATION_BYTES, SMALL_CACHE_BYTES = 0.6 * GIB, GIB


@dataclass(frozen=True)
class Workload:
    """Token counts. A sequence of length `certain` is sure to occur, and none is longer than `longest`.

    `trained` and `sampled` are the most tokens that one step trains on and keeps in the KV cache.
    """

    certain: int
    longest: int
    trained: int
    sampled: int

    @classmethod
    def of(cls, config: Config, shape: ModelShape, prompt: int | None = None, *, is_sft: bool = False) -> Self:
        """`prompt` is the length of the longest prompt, or with `is_sft` of the longest example, if that is known."""
        if is_sft:
            longest = prompt or config.data.max_tokens or min(shape.context, 4 * ASSUMED_PROMPT_TOKENS)
            return cls(prompt or 1, longest, 2 * config.data.examples_per_step * longest, 0)
        rollout, tokens = config.rollout, min(prompt or ASSUMED_PROMPT_TOKENS, shape.context)
        reply = min(rollout.max_tokens, shape.context - tokens)
        step = rollout.groups_per_step * (tokens + rollout.group_size * reply)
        evaluated = config.eval.count(config.inference.max_sequences) if config.eval.every else 0
        sampled = max(step * (rollout.max_staleness + 1), evaluated * (tokens + config.eval.samples * reply))
        return cls(min(prompt or 1, tokens), tokens + reply, step, sampled)


@dataclass(frozen=True)
class MemoryModel:
    """The bytes that one trainer process needs on its device, with the sampler if `has_sampler`."""

    config: Config
    shape: ModelShape
    device: DeviceMemory
    work: Workload
    has_sampler: bool = True
    teacher_parameters: int = 0
    has_images: bool = False  # the vision tower is loaded only for a run that has any

    @classmethod
    def of(
        cls,
        config: Config,
        device: torch.device,
        tokens: int | None,
        *,
        is_sft: bool,
        has_sampler: bool,
        has_images: bool = False,
    ) -> Self:
        """For the model that `config` names. `tokens` is as `prompt` in `Workload.of`."""
        shape, memory = read_shape(locate(config.model)), device_memory(device, compute_dtype(device, config.dtype))
        if device.type == "cpu":  # a node's ranks share its memory
            memory = replace(memory, bytes=memory.bytes * config.trainer.nodes // config.trainer.processes)
        work = Workload.of(config, shape, tokens, is_sft=is_sft)
        return cls(config, shape, memory, work, has_sampler, local_teacher_parameters(config), has_images)

    def fitted(self) -> Self:
        """As `sized`, for a run that is about to start. It is refused if it cannot fit."""
        self.require_fit()
        before, after = self.config.trainer, (sized := self.sized()).config.trainer
        if chosen := [
            f"trainer.{key} = {value}".lower() for key, value in after if value and value != getattr(before, key)
        ]:
            log.info("For a peak of about %.1f GiB, the run uses %s.", sized.peak / GIB, ", ".join(chosen))
        return sized

    def parts(self) -> dict[str, float]:
        """The parts of the peak. Sampling, training and the export take turns, so each counts only its excess."""
        training = self._freed_gradients + self._activations(self._microbatch)
        sampling = self._sampler_copies + min(self.config.inference.cache_bytes, self._wanted_cache)
        sampling = max(sampling - training, 0) if self._is_synchronous else sampling
        return {
            "weights and optimizer": self._weights + self._freed_gradients,
            "activations": training - self._freed_gradients,
            "cache": sampling * self.has_sampler,
            "sampler's activations": self._reused_activations,
            "export": max(self._export - training - sampling * self.has_sampler, 0),
            "libraries": self._libraries,
        }

    @property
    def peak(self) -> float:
        return sum(self.parts().values())

    @property
    def chunk_logits(self) -> int:
        if self.device.kind != "cuda":
            return CHUNK_LOGITS // 2 if self.saves_memory else CHUNK_LOGITS
        return min(MAX_GPU_CHUNK_LOGITS, max(CHUNK_LOGITS, 1 << (self.device.bytes // 256).bit_length() - 1))

    def sized(self) -> Self:
        """With the fastest values that fit for the unset settings, or else with those that take the least memory."""
        trainer, tokens = self.config.trainer, max(self.work.longest, min(MIN_MICROBATCH, self.work.trained))
        can_offload = self.device.kind == "cuda" and not self.config.lora.rank
        options = [
            self._with("trainer", offload_optimizer=offload, recompute=recompute)
            for offload in _unless_set(trainer.offload_optimizer, [False, True] if can_offload else [False])
            for recompute in _unless_set(trainer.recompute, [False, True])
        ]
        tokens = max(trainer.tokens_per_microbatch or tokens, self.work.longest)
        fitting = (each for each in options if each._activations(tokens) <= each._activation_budget)
        return next(fitting, options[-1])._with_microbatch()._with_cache()._with_reuse()

    def require_fit(self) -> None:
        """Refuse a run that cannot fit, and warn of one that fits only while its replies are short."""
        if (least := self._least_peak(self.work.certain)) > self.device.bytes:
            raise UsageError(f"{self._shortfall(least)} {self.remedy()}")
        if (least := self._least_peak(self.work.longest)) > self.device.bytes:
            log.warning(
                "Sequences of %d tokens will not fit. %s %s", self.work.longest, self._shortfall(least), self.remedy()
            )

    def remedy(self) -> str:
        """The settings that would make the longest sequence fit."""
        found = [
            " and ".join(settings)
            for settings, model in self._alternatives()
            if model._least_peak(self.work.longest) <= self._usable
        ]
        if not found:
            return "Use a smaller model, shorter sequences, or a device with more memory."
        return f"It would fit with {', or with '.join(found[:3])}."

    def _alternatives(self) -> Iterator[tuple[list[str], Self]]:
        config, trainer = self.config, self.config.trainer
        unset = dict.fromkeys(("tokens_per_microbatch", "recompute", "offload_optimizer"))
        given = [f"trainer.{key} unset" for key in unset if getattr(trainer, key) is not None]
        base = self._with("trainer", **unset)
        if given:
            yield given, base
        rank = [] if config.lora.rank else ["lora.rank = 16"]
        if rank and config.optimizer.precision == "float32":
            yield [*given, 'optimizer.precision = "bfloat16"'], base._with("optimizer", precision="bfloat16")
        if rank:
            yield [*given, *rank], base._with("lora", rank=16)
        if config.lora.quantize != "nf4" and trainer.processes == 1 and config.inference.backend != "vllm":
            quantized = base._with("lora", rank=config.lora.rank or 16, quantize="nf4")
            yield [*given, *rank, 'lora.quantize = "nf4"'], quantized
        if self.device.kind == "cuda" and not config.lora.quantize:
            for ranks in (trainer.processes * factor for factor in (2, 4, 8)):
                yield [*given, f"trainer.processes = {ranks}"], base._with("trainer", processes=ranks)

    def _least_peak(self, tokens: int) -> float:
        """The peak with sequences of at most this length, and only as many at a time as the settings demand."""
        model = replace(self, work=Workload(tokens, tokens, tokens, tokens)).sized()
        return model.peak - model._reused_activations

    def _shortfall(self, needed: float) -> str:
        return (
            f"Training {self.config.model} needs about {needed / GIB:.1f} GiB, and "
            f"{'each rank has' if self.config.trainer.processes > 1 else 'there are'} "
            f"{self.device.bytes / GIB:.1f} GiB on {self.device.kind}."
        )

    def _with(self, table: str, **changes: Any) -> Self:
        changed = getattr(self.config, table).model_copy(update=changes)
        return replace(self, config=self.config.model_copy(update={table: changed}))

    def _with_microbatch(self) -> Self:
        if self.config.trainer.tokens_per_microbatch:
            return self
        budget, default = self._activation_budget, self._microbatch
        if self.device.kind != "cuda" and self._activations(default) <= budget:
            return self
        if self.device.kind == "cuda":  # leave half, because a sampler may share the GPU from another process
            budget /= 2
        fitting = int((budget - self._activations(0) - self._logit_bytes(self.work.trained)) / self._token_bytes)
        tokens = max(min(fitting, MAX_GPU_MICROBATCH), self.work.longest, MIN_MICROBATCH)
        return self._with("trainer", tokens_per_microbatch=tokens)

    def _with_cache(self) -> Self:
        if self.config.inference.cache_gib or not self.has_sampler:
            return self
        room = self._usable - self._weights - self._libraries - self._sampler_copies
        if not self._is_synchronous:
            room -= self._freed_gradients + self._activations(self._microbatch)
        room = min(room, SMALL_CACHE_BYTES) if self.saves_memory else room
        return self._with("inference", cache_gib=cache_gib(room, self.shape, self.device, self.work.longest))

    def _with_reuse(self) -> Self:
        if (given := self.config.inference.activations_gib) is not None:
            return self._with("inference", activations_gib=min(given, self.device.bytes / GIB))
        if not self._can_reuse or self.saves_memory or self.config.trainer.recompute or has_address_limit():
            return self
        room = min(self._usable - self.peak, self.device.bytes / 3)
        # Replies are often much shorter than their limit, but a step that does not fit reuses nothing.
        is_useful = 4 * room > self.work.trained * self.shape.output_bytes(self.device.itemsize)
        return self._with("inference", activations_gib=room / GIB) if is_useful else self

    @property
    def _can_reuse(self) -> bool:
        """Whether the trainer can reuse the sampler's activations."""
        shares_model = self.has_sampler and self._is_synchronous and not self.config.lora.rank
        return shares_model and self.device.kind == "cpu" and self.shape.is_dense_decoder

    @property
    def _reused_activations(self) -> float:
        wanted = self.work.trained * self.shape.output_bytes(self.device.itemsize)
        return min((self.config.inference.activations_gib or 0) * GIB, wanted) * self._can_reuse

    @property
    def _usable(self) -> float:
        return USABLE[self.device.kind] * self.device.bytes

    @property
    def saves_memory(self) -> bool:
        """Whether the run should take little memory even where there is more."""
        asked = self.config.lora.quantize or self.config.optimizer.precision == "bfloat16"
        return bool(asked) and self.device.kind == "cpu"

    @property
    def _is_synchronous(self) -> bool:
        """Such a run frees the KV cache before it trains, so the two never take memory at once."""
        return not self.config.rollout.max_staleness

    @property
    def _activation_budget(self) -> float:
        room = self._usable - self._weights - self._freed_gradients - self._libraries
        if self.has_sampler and not self._is_synchronous:
            room -= self._sampler_copies + 2 * self.work.longest * self._cache_token_bytes
        return min(room, SMALL_ACTIVATION_BYTES) if self.saves_memory else room

    @property
    def _libraries(self) -> float:
        return LIBRARY_BYTES + QUANTIZER_BYTES * (self.device.kind != "cuda" and bool(self.config.lora.quantize))

    @property
    def _trained_parameters(self) -> int:
        lora, (dense, experts) = self.config.lora, self.shape.adapter_widths
        return lora.rank * (dense + experts * lora.experts) or self.shape.parameters

    @property
    def _is_compact(self) -> bool:
        """Whether the optimizer keeps remainders in place of float32 copies, and frees the gradient between steps."""
        trainer = self.config.trainer
        return trainer.processes == 1 and bool(
            trainer.offload_optimizer or self.config.optimizer.precision != "float32"
        )

    @property
    def _gradient_itemsize(self) -> int:
        is_low = self._is_compact and self.config.optimizer.precision == "bfloat16"
        return self.device.itemsize if is_low else 4

    @property
    def _freed_gradients(self) -> float:
        return self._trained_parameters * self._gradient_itemsize * self._is_compact

    @property
    def _weights(self) -> float:
        """What stays allocated: every model's weights, and the optimizer's state."""
        config, shape, itemsize, ranks = self.config, self.shape, self.device.itemsize, self.config.trainer.processes
        on_device = not (config.trainer.offload_optimizer and self.device.kind == "cuda")
        moments = (4 if config.optimizer.precision == "bfloat16" else 8) * on_device
        if self._is_compact:
            each = itemsize + (4 - itemsize) * on_device + moments
        else:
            each = 4 + 4 + moments + itemsize * (itemsize < 4 and ranks == 1)
        copies = config.objective.needs_reference and not config.lora.rank
        frozen = itemsize * (copies * shape.parameters + self.teacher_parameters)
        base = frozen_bytes(shape, self.device, config.lora.quantize) if config.lora.rank else 0
        # A rank all-gathers the embedding, the LM head and two blocks, and reduces their gradients in float32.
        gathered = shape.parameters - shape.linear_parameters * (1 - 2 / shape.layers)
        gathered *= (itemsize if config.lora.rank else 2 * itemsize + 4) * (ranks > 1)
        tower = itemsize * shape.tower_parameters * self.has_images  # it is not sharded
        return (each * self._trained_parameters + frozen + base) / ranks + gathered + tower

    @property
    def _microbatch(self) -> int:
        largest = self.config.trainer.microbatch_tokens(
            self.device.kind, self.work.longest, bool(self.config.lora.rank)
        )[0]
        return max(min(largest, self.work.trained), self.work.longest)

    @property
    def _layer_bytes(self) -> int:
        return self.shape.activation_bytes(self.device.kind, self.device.itemsize, bool(self.config.lora.rank))

    @property
    def _token_bytes(self) -> float:
        """The activations of one token. The backward pass needs about one more layer's for its temporaries."""
        shape, layer = self.shape, self._layer_bytes
        kept = shape.layers * 4 * shape.hidden_size + layer if self.config.trainer.recompute else shape.layers * layer
        return kept + layer / 2

    def _logit_bytes(self, tokens: int) -> float:
        return 4 * min(tokens * self.shape.vocabulary, (KEPT_CHUNKS + 1) * self.chunk_logits) * 1.125

    def _activations(self, tokens: int) -> float:
        dequantized = self.shape.largest_matrix * self.device.itemsize * bool(self.config.lora.quantize)
        return tokens * self._token_bytes + self._logit_bytes(tokens) + dequantized

    @property
    def _cache_token_bytes(self) -> int:
        return self.shape.cache_bytes(self.device.itemsize)

    @property
    def _wanted_cache(self) -> float:
        rollout = self.config.rollout
        states = 2 * rollout.groups_per_step * rollout.group_size * 4 * self.shape.state_size
        return self.work.sampled * self._cache_token_bytes + states

    @property
    def _sampler_copies(self) -> float:
        """The sampler's own weights: older ones in an asynchronous run, merged with LoRA, or packed for a CPU."""
        config, shape, itemsize = self.config, self.shape, self.device.itemsize
        if config.lora.quantize:
            return 0
        merged = (shape.linear_parameters - shape.expert_parameters) * (itemsize == 4)
        own = merged if config.lora.rank else shape.parameters * bool(config.rollout.max_staleness)
        return itemsize * own + packed_bytes(shape, self.device)

    @property
    def _export(self) -> float:
        """An export is written from the host's memory, in float32. Float32 master weights need no copy."""
        shape, size = self.shape, 4 * self.shape.parameters
        if self.device.kind == "cuda" or not (self.config.lora.rank or self._is_compact or self.device.kind == "mps"):
            return 0
        if fits_one_file(size, self._is_compact and not self.config.lora.rank) or not shape.is_decoder:
            return size
        return max(SHARD_BYTES, 4 * shape.vocabulary * shape.hidden_size) + 3 * 4 * shape.largest_matrix


def local_teacher_parameters(config: Config) -> int:
    """The size of a teacher that the trainer loads, or 0."""
    teacher = None if config.objective.teacher_is_remote else config.objective.teacher
    return read_shape(locate(teacher, "objective.teacher")).parameters if teacher else 0


def frozen_bytes(shape: ModelShape, device: DeviceMemory, quantize: str | None) -> float:
    """The weights of a model that is not trained."""
    if quantize:
        others = shape.parameters - shape.linear_parameters
        return BYTES_PER_WEIGHT[quantize] * shape.linear_parameters + device.itemsize * others
    expert_itemsize = 2 if device.kind == "cpu" else device.itemsize  # they stay in bfloat16, as they are stored
    return device.itemsize * (shape.parameters - shape.expert_parameters) + expert_itemsize * shape.expert_parameters


def packed_bytes(shape: ModelShape, device: DeviceMemory) -> int:
    """The copy of the weights that the CPU decoder keeps."""
    packed = shape.linear_parameters + shape.vocabulary * shape.hidden_size
    return device.itemsize * packed * (device.kind == "cpu" and shape.is_dense_decoder)


def sampler_cache_gib(shape: ModelShape, device: DeviceMemory, quantize: str | None, shares_gpu: bool) -> float:
    """The cache of an engine that has a model of its own. With `shares_gpu`, another process trains on its GPU."""
    weights = frozen_bytes(shape, device, quantize) + (0 if quantize else packed_bytes(shape, device))
    room = USABLE[device.kind] * device.bytes - LIBRARY_BYTES - weights
    room *= SHARED_GPU_CACHE if shares_gpu else 1
    return cache_gib(room, shape, device, min(shape.context, 8 * ASSUMED_PROMPT_TOKENS))


def cache_gib(room: float, shape: ModelShape, device: DeviceMemory, longest: int) -> float:
    """A cache takes most of the `room` on a GPU, and at most a quarter of a host's memory. It holds two sequences."""
    size = 0.9 * room if device.kind == "cuda" else min(room, device.bytes / 4)
    return max(size, 2 * longest * shape.cache_bytes(device.itemsize) + 8 * 4 * shape.state_size) / GIB


def _unless_set(value: bool | None, options: list[bool]) -> list[bool]:
    return options if value is None else [value]
