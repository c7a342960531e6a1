"""Decide which processes a run needs, and have `strop.launch` start them where `launch.mode` says."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, replace
from typing import Any

from rich.progress import Progress

from strop.commands.config import Config, Source, resolve
from strop.core.errors import UsageError
from strop.core.interruption import FailureWatcher, never, run_interruptibly
from strop.core.settings import stored, to_toml
from strop.inference.vllm.command import gpus_in
from strop.inference.vllm.sizing import ModelSize
from strop.ipc.process import MAX_SETTINGS_BYTES, SETTINGS_VARIABLE, hand_over, python, take_over
from strop.launch import slurm
from strop.launch.agent import gpu_bytes, visible_gpus
from strop.launch.launcher import Cluster, Job, Launched, launch, on_this_machine
from strop.launch.ray import on_ray
from strop.launch.roles import Role, Topology, servers_that_fit
from strop.launch.supervisor import Supervisor
from strop.run.directory import RunDirectory
from strop.run.result import Submitted, read_result
from strop.storage.paths import located

SHARED_WITH_TRAINER = ("model", "steps", "dtype", "processor_kwargs", "objective", "optimizer", "lora")
CLUSTERS: dict[str, Cluster] = {"ray": on_ray, "slurm": slurm.on_slurm}


def topology_of(config: Config) -> Topology:
    """The running roles that the settings name."""
    key = config.server.key
    return Topology(
        servers=config.inference.urls,
        trainer=config.trainer.url,
        key=key,
        servers_key=config.inference.api_key or key,
        weights_dir=config.launch.weights_dir,
    )


def settings_for(config: Config, topology: Topology | None = None, *, envs: bool = True) -> dict[str, str]:
    """The environment variable from which another process gets these by `role_settings`."""
    settings = config.model_dump(exclude_unset=True, exclude=None if envs else {"env"})
    return hand_over({"settings": settings, "topology": asdict(topology) if topology else None})


def role_settings(source: Source) -> tuple[Config, Topology]:
    """What a launcher handed to this process, or else what `source` gives."""
    handed = take_over()
    config, _ = resolve(handed.get("settings", source))
    return config, Topology(**handed["topology"]) if handed.get("topology") else topology_of(config)


def why_not_portable(config: Config) -> str | None:
    """Why another process could not load the environments from these settings, if it could not."""
    for index, env in enumerate(config.env):
        if env.name.startswith(("python:", "__main__:")):
            return f"env.{index} exists only in this Python process"
        for key, value in env.options.items():
            if not _survives_json(value):
                return f"env.{index}.{key} is not plain data"
    too_long = len(settings_for(config)[SETTINGS_VARIABLE]) > MAX_SETTINGS_BYTES
    return f"the settings take over {MAX_SETTINGS_BYTES:,} bytes" if too_long else None


def roles_of(config: Config, command: str) -> list[Role]:
    """The roles of `strop rl` or `strop sft` besides the orchestrator, less any that the settings say are running."""
    launch, trainer, roles = config.launch, config.trainer, []
    apart = launch.mode != "inline" if command == "rl" else launch.mode in CLUSTERS
    if not trainer.url:
        for node in range(trainer.nodes):
            name, inline = f"trainer's node {node}" if node else "trainer", not apart and trainer.processes == 1
            roles.append(Role("trainer", name, trainer.processes // trainer.nodes, node, inline))
    if command == "rl" and not config.inference.urls:
        roles = [*_servers(config, roles), *roles]
    if command == "rl":
        roles += [Role("worker", f"environment worker {number}") for number in range(1, launch.env_workers + 1)]
    return roles


def launch_all(config: Config, progress: Progress) -> str:
    """Run RL with the orchestrator as a child process too, and return the run's `output_dir`."""

    def show(heartbeat: Mapping[str, Any]) -> None:
        step = heartbeat["step"]
        bar = progress.task_ids[0] if progress.tasks else progress.add_task("", total=config.steps, completed=step)
        progress.update(bar, completed=step)

    with _launch(config, [Role("orchestrator", "orchestrator"), *roles_of(config, "rl")]) as launched:
        following = Supervisor(launched.processes, config.launch).follow(launched.processes[0], show)
        return run_interruptibly(following, announce=False)["output_dir"]


@contextmanager
def launch_others(
    config: Config, command: str, given: Topology | None = None
) -> Iterator[tuple[Topology, FailureWatcher]]:
    """For an orchestrator in this process, start the roles that need their own, unless they are `given`.

    Yields the topology, and a function that raises when one of those roles fails.
    """
    roles = roles_of(config, command)
    if given or all(role.inline for role in roles):
        yield given or topology_of(config), never
        return
    with _launch(config, roles, for_tinker=command == "tinker") as launched:
        import torch  # which takes seconds, while the other roles start

        threads = torch.get_num_threads()
        torch.set_num_threads(launched.threads)
        try:
            yield launched.topology, Supervisor(launched.processes, config.launch).watch
        finally:
            torch.set_num_threads(threads)


def slurm_script(config: Config, command: str) -> str:
    """The job's script. It holds no secret."""
    slurm.assign(roles_of(config, command), config.launch.slurm)  # a run that cannot fit should not first queue
    return slurm.script(config.launch.slurm, python("strop", "_slurm-job", command), to_toml(config))


def submit(config: Config, command: str) -> Submitted:
    """Submit the run to Slurm. The settings with their secrets go in the job's environment."""
    _require_portable(config, "A Slurm job")
    so_far = read_result(str(config.output_dir))
    return Submitted(**vars(so_far), job=slurm.submit(slurm_script(config, command), settings_for(config)))


def in_slurm_job(config: Config, train: Callable[[], object]) -> None:
    """Call `train`. If Slurm stops it, the job is requeued; otherwise the result is printed."""

    def saved_step() -> int:
        checkpoint = RunDirectory(located(str(config.output_dir))).checkpoints.newest()
        return checkpoint.step if checkpoint else 0

    if slurm.run_job(train, saved_step):
        print(read_result(str(config.output_dir)))


def shared_settings(config: Config) -> dict[str, Any]:
    """The settings that decide an update, on which the trainer and the orchestrator must agree."""
    return {key: value for key, value in stored(config).items() if key in SHARED_WITH_TRAINER}


def trainer_key(topology: Topology) -> str:
    if not (key := topology.key):
        raise UsageError(
            "Traffic to the trainer needs a key. Give every role the same one, in the environment variable "
            "STROP_API_KEY or as server.api_key; `openssl rand -hex 16` makes one."
        )
    if not (key.isascii() and key.isprintable()) or key != key.strip():
        raise UsageError("The key (STROP_API_KEY or server.api_key) must be printable ASCII, with no space around it.")
    return key


def _servers(config: Config, trainers: Sequence[Role]) -> list[Role]:
    """Unless the user has counted them: as many as fit, each on the fewest GPUs that hold the model."""
    launch, is_vllm = config.launch, config.inference.backend == "vllm"
    count, gpus = launch.inference_servers, launch.gpus_per_server
    if launch.mode == "inline" and not is_vllm and count in (None, 1):
        return [Role("inference", "inference server", inline=True)]
    stated = gpus_in(config.inference.vllm.args) if is_vllm else None
    gpus = max(gpus, stated or 1)
    if not count and any(nodes := _gpus_of_nodes(config)):
        if is_vllm and not stated and (memory := gpu_bytes()):
            needed = ModelSize.of(config.model).gpus_needed(4 if config.dtype == "float32" else 2, memory)
            gpus = max(gpus, min(needed, nodes[0]))
        count = servers_that_fit(nodes, trainers, gpus)
    if not count or count == 1:
        return [Role("inference", "inference server", gpus)]
    return [Role("inference", f"inference server {number}", gpus) for number in range(1, count + 1)]


def _gpus_of_nodes(config: Config) -> list[int]:
    """How many GPUs the run has on each node. On Ray it has only those that it asks for."""
    launch = config.launch
    if config.device not in ("auto", "cuda") or launch.mode == "ray":
        return []
    return [launch.slurm.gpus_per_node] * launch.slurm.nodes if launch.mode == "slurm" else [len(visible_gpus())]


def _launch(config: Config, roles: Sequence[Role], for_tinker: bool = False) -> AbstractContextManager[Launched]:
    def command(role: Role, topology: Topology) -> tuple[list[str], dict[str, str]]:
        name = "_worker" if role.kind == "worker" else role.kind
        options = [f"--node-rank={role.node_rank}"] if role.node_rank else []
        envs = role.kind in ("orchestrator", "worker")  # only these get the environments' secrets
        return python("strop", name, *options), settings_for(config, topology, envs=envs)

    if any(role.kind == "worker" for role in roles):
        _require_portable(config, "An environment worker")
    overlap = config.rollout.max_staleness > 0
    given = replace(topology_of(config), for_tinker=for_tinker)
    job = Job(roles, command, config.launch, given, config.output_dir or "runs", config.device, overlap)
    return launch(job, CLUSTERS.get(config.launch.mode, on_this_machine))


def _require_portable(config: Config, subject: str) -> None:
    if reason := why_not_portable(config):
        raise UsageError(f"{subject} cannot run in another process, because {reason}. Move that into a file.")


def _survives_json(value: Any) -> bool:
    try:
        return bool(json.loads(json.dumps(value)) == value)
    except (TypeError, ValueError):
        return False
