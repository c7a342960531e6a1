"""Reserve a place for each role on a running Ray cluster, with an actor that runs its node agent."""

import logging
import math
import os
import socket
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from strop.core.errors import RunError, UsageError
from strop.launch.launcher import GRACE_SECONDS, AgentProcess, Job, Node, Placement
from strop.launch.roles import Role

CONNECT_SECONDS = 10
NOTICE_SECONDS = 30
HOW = "Start one with `ray start --head`, or set RAY_ADDRESS to the head's host and port"

log = logging.getLogger("strop")


@contextmanager
def on_ray(job: Job) -> Iterator[Placement]:
    """When the block ends, or this process does, Ray ends the actors and has its resources back."""
    with _connected() as ray, ExitStack() as stack:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

        wanted, hosts = bundles(job.roles, job.device, ray.cluster_resources()), {}
        if wanted:
            # Pack GPU roles onto few machines, to leave others wholly free. Spread CPU roles, to use more cores.
            packing = "PACK" if any("GPU" in each for each in wanted.values()) else "SPREAD"
            group = ray.util.placement_group(list(wanted.values()), packing)
            stack.callback(ray.util.remove_placement_group, group)
            _wait_for(ray, group, job.settings.startup_seconds)
            placed = ray.util.placement_group_table(group)["bundles_to_node_id"]
            hosts = {role: placed[index] for index, role in enumerate(wanted)}
        machines, here = {each["NodeID"]: each for each in ray.nodes()}, ray.get_runtime_context().get_node_id()
        computing = Counter(host for role, host in hosts.items() if role.kind != "worker")
        actor_class, actors, placement = ray.remote(AgentProcess), list[Any](), {}
        stack.callback(_close, ray, actors)
        for role in job.roles:
            machine, bundle = machines[hosts.get(role, here)], wanted.get(role, {})
            if role in wanted:
                strategy: Any = PlacementGroupSchedulingStrategy(group, list(wanted).index(role))
                threads = max(int(machine["Resources"].get("CPU", 1)) // max(computing[hosts[role]], 1), 1)
                env = {name: value for name, value in os.environ.items() if name.startswith("STROP_")}
                env["OMP_NUM_THREADS"] = str(threads)
            else:  # the orchestrator runs beside the launcher, as the user's own program would
                strategy, env = NodeAffinitySchedulingStrategy(here, soft=False), dict(os.environ)
            resources = {"num_cpus": bundle.get("CPU", 0), "num_gpus": bundle.get("GPU", 0)}
            actors.append(actor_class.options(**resources, scheduling_strategy=strategy).remote([], env))
            address = machine["NodeManagerAddress"]
            placement[role] = Node(address, address, partial(_call, ray, actors[-1]))
        try:
            yield placement
        except RunError as error:
            if all(node.lost or node.silent for node in placement.values()):  # without its head, Ray will kill us
                log.warning("%s", error)
            raise


def bundles(roles: Sequence[Role], device: str, cluster: Mapping[str, float]) -> dict[Role, dict[str, float]]:
    """What is reserved for each role but the orchestrator."""
    on_gpus = device == "cuda" or (device == "auto" and cluster.get("GPU", 0) > 0)
    roles = [role for role in roles if role.kind != "orchestrator"]
    per_core = math.ceil(len(roles) / cluster["CPU"]) if cluster.get("CPU") else 1
    return {
        role: {"CPU": 1000 // per_core / 1000} | ({"GPU": role.gpus} if on_gpus and role.gpus else {}) for role in roles
    }


@contextmanager
def _connected() -> Iterator[Any]:
    try:
        import ray
    except ModuleNotFoundError:
        raise UsageError('launch.mode = "ray" needs Ray. Install it: pip install "strop[ray]"') from None
    if ray.is_initialized():  # by the caller, whose connection it stays
        yield ray
        return
    _check_address(address := os.environ.get("RAY_ADDRESS") or "auto")
    try:
        ray.init(address, logging_level=logging.ERROR)
    except ConnectionError:
        raise UsageError(f"No Ray cluster was found. {HOW}.") from None
    except (RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise UsageError(f"The Ray cluster cannot be used: {error}") from None
    try:
        yield ray
    finally:
        ray.shutdown()


def _check_address(address: str) -> None:
    """Fail quickly on an unreachable address, which Ray itself would retry for minutes."""
    if "://" in address:
        raise UsageError(
            f'RAY_ADDRESS is "{address}", and strop must run on one of the cluster\'s machines. '
            "Send the command there with `ray job submit`."
        )
    if address != "auto":
        try:
            parts = urlsplit(f"//{address}")
            socket.create_connection((parts.hostname, parts.port or 0), CONNECT_SECONDS).close()
        except (OSError, ValueError) as error:
            raise UsageError(f'No Ray cluster answers at RAY_ADDRESS = "{address}" ({error}). {HOW}.') from None


def _wait_for(ray: Any, group: Any, seconds: float) -> None:
    """Wait for the placement group, because a busy or autoscaling cluster may have room later."""

    def shortage() -> str:
        needs = Counter(_amounts(bundle) for bundle in group.bundle_specs)
        listed = " and ".join(f"{count} × ({amounts})" for amounts, count in needs.items())
        return f"The run needs {listed}, each on one machine, and Ray has free: {_amounts(ray.available_resources())}."

    deadline, patience = time.monotonic() + seconds, 5
    while not group.wait(max(min(patience, math.ceil(deadline - time.monotonic())), 1)):
        if time.monotonic() > deadline:
            raise RunError(f"No room was found in {seconds:g} seconds (launch.startup_seconds). {shortage()}")
        log.info("Waiting for room. %s", shortage())
        patience = NOTICE_SECONDS


def _amounts(resources: Mapping[str, float]) -> str:
    return ", ".join(f"{resources[name]:g} {name}" for name in ("GPU", "CPU") if name in resources) or "nothing"


def _call(ray: Any, actor: Any, method: str, **arguments: Any) -> Any:
    try:
        return ray.get(actor.call.remote(method, **arguments))
    except ray.exceptions.RayError as error:
        said = [line.strip() for line in str(error).splitlines() if line.strip()]
        raise RunError(f"its Ray actor has failed. Ray says: {said[-1]:.300}".rstrip(".")) from None


def _close(ray: Any, actors: Sequence[Any]) -> None:
    with suppress(ray.exceptions.RayError):
        closing = [actor.close.remote() for actor in actors]
        ray.wait(closing, num_returns=len(closing), timeout=GRACE_SECONDS + 1)
        for actor in actors:
            ray.kill(actor)
