"""Run roles on this machine, as children of this process."""

import os
import random
import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from rich.progress import Progress

from strop.core.errors import RunError, UsageError
from strop.run.interruption import Alarm, never, run_interruptibly
from strop.run.launch import heartbeat
from strop.run.launch.child import Child
from strop.run.launch.guardian import guarded
from strop.run.launch.handover import wired
from strop.run.launch.roles import (
    Address,
    Layout,
    Role,
    inference_roles,
    orchestrator_role,
    servers_to_start,
    starts_trainer,
    trainer_role,
)
from strop.run.launch.scratch import holding, scratch_path
from strop.run.launch.shares import Share, available_cores, available_gpus, share_out
from strop.run.launch.supervisor import Supervisor
from strop.run.settings import Config

LOOPBACK = "127.0.0.1"
PORTS = range(20_000, 32_768)  # below those that outgoing connections take, so that one stays free until it is used
GRACE_SECONDS = 3
SHARED_GPU_SHARE = 0.3  # vLLM would take nearly all, and training needs far more than sampling


@dataclass(frozen=True)
class Plan:
    """The inference servers and the trainer to start. `threads` is for whichever of them stays in this process."""

    layout: Layout
    roles: list[Role]
    scratch: Path
    threads: int


def launch(config: Config, progress: Progress) -> str:
    """Train with the orchestrator as a child too, and return the run's `output_dir`."""
    plan = plan_here(config)
    own = {**Share(threads=1).environment(), heartbeat.VARIABLE: "1"}
    roles = [orchestrator_role(config, plan.layout).with_environment(own), *plan.roles]

    def show(beat: heartbeat.Beat) -> None:
        bar = progress.task_ids[0] if progress.tasks else progress.add_task("", total=config.steps, completed=beat.step)
        progress.update(bar, completed=beat.step)

    with running(roles, plan.scratch) as children:
        following = Supervisor(children, config.launch).follow(children[0], show)
        return run_interruptibly(following, announce=False).output_dir


@contextmanager
def beside(config: Config) -> Iterator[tuple[Config, Alarm]]:
    """Start the roles that cannot share this process. Gives the settings that reach them, and their failure."""
    if not servers_to_start(config) and not starts_trainer(config):
        yield config, never
        return
    plan = plan_here(config)
    with running(plan.roles, plan.scratch) as children, _threads(plan.threads):
        yield (
            wired(wired(config, plan.layout.wiring()), plan.layout.keying()),
            Supervisor(children, config.launch).watch,
        )


@contextmanager
def running(roles: Sequence[Role], scratch: Path) -> Iterator[list[Child]]:
    """When the block ends, so have the children and all that they started, and `scratch` is gone."""
    children: list[Child] = []
    with guarded(scratch) as marks, holding(scratch):
        environment = {**os.environ, **marks, "PYTHONIOENCODING": "utf-8:backslashreplace"}
        for forcing in ("FORCE_COLOR", "TTY_COMPATIBLE"):  # only the launcher draws
            environment.pop(forcing, None)
        try:
            for role in roles:
                children.append(Child(role, environment))
            yield children
        finally:
            for child in children:
                child.terminate(quietly=True)
            for child in children:
                child.close(0 if child.stopped() else GRACE_SECONDS)


def plan_here(config: Config) -> Plan:
    servers, trains = servers_to_start(config), starts_trainer(config)
    if not config.trainer.url and config.trainer.nodes > 1:
        raise UsageError(
            f'trainer.nodes = {config.trainer.nodes} needs several machines, and launch.mode = "{config.launch.mode}" '
            "uses this one. Start `strop trainer` on each and set trainer.url, or choose a mode for clusters."
        )
    addresses, scratch = [Address(LOOPBACK, port) for port in free_ports(servers + trains)], scratch_path()
    elsewhere = config.inference.urls or config.trainer.url
    layout = Layout(
        servers=addresses[:servers],
        trainer=addresses[-1] if trains else None,
        key=config.server.key or secrets.token_urlsafe(32),
        weights_dir=config.launch.weights_dir or (None if elsewhere else str(scratch)),
    )

    samples_inline = not servers and not config.inference.urls
    gpus = available_gpus() if config.device in ("auto", "cuda") else []
    trainer, samplers = share_out(
        available_cores(),
        gpus[::-1] if samples_inline else gpus,  # this process will use the first
        ranks=0 if config.trainer.url else config.trainer.processes,
        servers=servers + samples_inline,
        overlap=config.rollout.max_staleness > 0,
    )
    if any(set(share.gpus) & set(trainer.gpus) for share in samplers) and not config.inference.vllm.gpu_memory_share:
        vllm = config.inference.vllm.model_copy(update={"gpu_memory_share": SHARED_GPU_SHARE})
        config = wired(config, {"inference": {"vllm": vllm}})

    pairs = list(zip(inference_roles(config, layout), samplers, strict=False))
    pairs += [(trainer_role(config, layout), trainer)] if trains else []
    inline = samplers[0] if samples_inline else None if trains or config.trainer.url else trainer
    roles = [role.with_environment(share.environment()) for role, share in pairs]
    return Plan(layout, roles, scratch, inline.threads if inline else 1)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def free_ports(count: int) -> list[int]:
    found: list[int] = []
    for port in random.SystemRandom().sample(PORTS, len(PORTS)):  # a user's seed must not make two runs choose alike
        if len(found) == count:
            return found
        with suppress(OSError), socket.socket() as probe:
            probe.bind((LOOPBACK, port))
            found.append(port)
    raise RunError(f"No port from {PORTS[0]} to {PORTS[-1]} can be opened on {LOOPBACK}.")
