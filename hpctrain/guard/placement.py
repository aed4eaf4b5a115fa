"""Where a rank is: its node, its threads, its GPU, and an address that the others can reach."""

from __future__ import annotations

from hpctrain.cluster import network, resources
from hpctrain.errors import InputError
from hpctrain.guard import Guard
from hpctrain.text import name_ranks, say

ASK_FOR_GPUS = "Ask Slurm for GPUs (--gpus-per-node), or use --device cpu."


def ranks_here(guard: Guard) -> list[int]:
    """Return the ranks on this rank's node."""
    return [rank for rank, host in enumerate(guard.hosts) if host == guard.hosts[guard.rank]]


def ranks_by_host(guard: Guard) -> list[list[int]]:
    """Return the ranks of each node. They need not be consecutive."""
    groups: dict[str, list[int]] = {}
    for rank, host in enumerate(guard.hosts):
        groups.setdefault(host, []).append(rank)
    return list(groups.values())


def my_budget(guard: Guard) -> resources.MemoryBudget:
    """Return this rank's share of the node's memory."""
    return resources.memory_budget(len(ranks_here(guard)))


def my_threads(guard: Guard) -> int:
    """Return this rank's share of the node's cores. Collective."""
    mine = resources.allowed_cpus()
    everyone = guard.allgather(mine)
    return resources.thread_count(mine, [everyone[rank] for rank in ranks_here(guard)])


def gpu_index(guard: Guard, visible: int) -> tuple[int | None, bool]:
    """Return which of the `visible` GPUs this rank takes, and whether any GPU is shared.

    Collective. Ranks of a node that see the same GPUs take them in turn.
    """
    views = guard.allgather((visible, resources.gpu_view()))
    turns: dict[tuple[str, str], list[int]] = {}
    for rank, (count, view) in enumerate(views):
        if count:
            turns.setdefault((guard.hosts[rank], view), []).append(rank)
    shared = any(len(ranks) > views[ranks[0]][0] for ranks in turns.values())
    mine = next((ranks for ranks in turns.values() if guard.rank in ranks), None)
    return (mine.index(guard.rank) % visible if mine else None), shared


def my_gpu(guard: Guard, visible: int, remedy: str | None) -> int | None:
    """Return this rank's GPU if every rank has one. If not, return None, or refuse with `remedy`.

    Collective.
    """
    index, shared = gpu_index(guard, visible)
    without = [rank for rank, theirs in enumerate(guard.allgather(index)) if theirs is None]
    if without and remedy:
        raise InputError(
            f"cuda was asked for, but there is no GPU for {name_ranks(without)}.\n{remedy}"
        )
    if guard.rank == 0 and 0 < len(without) < guard.size:
        say(f"warning: there is no GPU for {name_ranks(without)}, so all ranks use the CPU.")
    elif guard.rank == 0 and shared:
        say("warning: there are more ranks than GPUs, so some share one.")
    return None if without else index


def address_of_rank_0(guard: Guard) -> str:
    """Return an address of rank 0 to which every rank has just connected. Collective."""
    if len(set(guard.hosts)) == 1:
        return network.LOOPBACK
    with network.listen(local_only=guard.rank != 0) as listener:
        addresses, port = guard.broadcast((network.own_addresses(), listener.getsockname()[1]))
        reached = guard.allreduce(
            [network.can_reach(address, port) for address in addresses], "min"
        )
    if not any(reached):
        raise InputError(
            f"not every rank can reach rank 0 ({guard.hosts[0]}) on port {port} at any of "
            f"{', '.join(addresses)}.\nAllow TCP connections between the nodes."
        )
    return addresses[reached.index(True)]
