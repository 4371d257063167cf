"""The links between the GPUs of a job: what --interconnect takes, and each GPU's usual ones.

A value has one or two parts, as in `nvlink:4+ib:2x200`. A part that is left out is the GPU's usual one.

    nvlink[:GPUS], pcie[:GPUS]     the link within a node, and how many GPUs a node has
    ib:GBIT, ethernet:GBIT         the network between nodes, in Gbit/s for a whole node. 8x400 is 3200

`ib` stands for any network with RDMA, so `roce` and `efa` mean the same. `ethernet` is TCP.
"""

import re
from typing import NamedTuple

from stepbench.base import parse
from stepbench.base.errors import UsageError, unknown
from stepbench.base.gpus import GPUS, Datasheet

HELP = (
    "links between the ranks, such as pcie, ib:8x400 or nvlink:4+ethernet:100. nvlink and pcie take the GPUs "
    "in a node, and ib and ethernet a whole node's Gbit/s (default: the GPU's usual server)"
)
_LINKS = {"nvlink": "NVLink", "pcie": "PCIe"}
_NETWORKS = {"ib": "InfiniBand", "roce": "RoCE", "efa": "EFA", "ethernet": "Ethernet (TCP)"}
_ALIASES = {"infiniband": "ib", "tcp": "ethernet", "eth": "ethernet", "nvswitch": "nvlink"}

# NVLink's GB/s in each direction, and the Gbit/s of InfiniBand in NVIDIA's own server with eight of the GPU.
_SERVERS = {
    "b200": (900, 3200),
    "h200": (450, 3200),
    "h100": (450, 3200),
    "a100-80gb": (300, 1600),
    "a100-40gb": (300, 1600),
    "v100-32gb": (150, 400),
    "v100-16gb": (150, 400),
}
# The GB/s in each direction of an NVLink bridge, which joins two cards.
_BRIDGES = {"h100-pcie": 300, "h100-nvl": 300, "a100-80gb-pcie": 300, "a100-40gb-pcie": 300}
_BRIDGES |= {"a40": 56, "rtx-a6000": 56, "rtx-3090": 56}
_USUAL_NODE, _USUAL_ETHERNET = 8, 100


class Interconnect(NamedTuple):
    """The links of a cluster. Rates are nominal, and for one direction."""

    link: str  # within a node: nvlink or pcie
    link_gb_per_s: float  # of one GPU
    node_size: int
    network: str  # between nodes: ib, roce, efa or ethernet
    network_gbit_per_s: float  # of one node

    def nodes(self, ranks: int) -> int:
        """Return how many nodes the ranks take."""
        return -(-ranks // self.node_size)

    def describe(self, ranks: int) -> str:
        """State the links that so many ranks use."""
        link = f"{_LINKS[self.link]} at {self.link_gb_per_s:g} GB/s"
        network = f"{_NETWORKS[self.network]} at {self.network_gbit_per_s:,g} Gbit/s a node"
        if self.nodes(ranks) == 1:
            return f"{link} within one node"
        if self.node_size == 1:
            return f"{network}, with one GPU in each"
        return f"{link} within nodes of {self.node_size}, and {network} between them"


class _Given(NamedTuple):
    """The parts of a value, with None for those that it leaves out."""

    link: str | None = None
    node_size: int | None = None
    network: str | None = None
    gbit_per_s: float | None = None


def parse_interconnect(raw: object) -> str:
    """Check a value of --interconnect, and return it in its plain form."""
    link, node_size, network, gbit_per_s = _parts(raw)
    within = f"{link}:{node_size}" if node_size else link
    return "+".join(filter(None, [within, network and f"{network}:{gbit_per_s:g}"]))


def interconnect(value: str | None, gpu: Datasheet) -> Interconnect:
    """Return the links that a value of --interconnect means for this GPU, or refuse links that it lacks."""
    given = _parts(value) if value else _Given()
    key = next(key for key, sheet in GPUS.items() if sheet == gpu)
    nvlink, infiniband = _SERVERS.get(key, (None, None))
    link, node_size = given.link or ("nvlink" if nvlink else "pcie"), given.node_size
    if link == "nvlink" and not nvlink:
        if key not in _BRIDGES:
            raise UsageError(f"--interconnect {value}: the {key} has no NVLink. Give pcie.")
        if node_size and node_size > 2:
            raise UsageError(
                f"--interconnect {value}: NVLink joins only two {key} cards. Give pcie:{node_size}."
            )
        nvlink, node_size = _BRIDGES[key], node_size or 2
    return Interconnect(
        link,
        nvlink if nvlink and link == "nvlink" else _pcie_gb_per_s(gpu),
        node_size or _USUAL_NODE,
        given.network or ("ib" if infiniband else "ethernet"),
        given.gbit_per_s or infiniband or _USUAL_ETHERNET,
    )


def _pcie_gb_per_s(gpu: Datasheet) -> float:
    """Return the rate of 16 lanes. Ampere brought PCIe 4, and Hopper PCIe 5."""
    return 16 if gpu.capability < (8, 0) else 32 if gpu.capability < (9, 0) else 64


def _parts(raw: object) -> _Given:
    if re.search(r", *[a-z]", parse.word(raw)):
        raise UsageError(
            f"{raw} is a list. Give one interconnect, joining a link and a network by +, as in pcie+ib:200."
        )
    given = _Given()
    for part in parse.word(raw).split("+"):
        name, has_number, number = (text.strip() for text in part.partition(":"))
        name = _ALIASES.get(name, name)
        if name in _LINKS and not given.link:
            given = given._replace(link=name, node_size=_node_size(name, number) if has_number else None)
        elif name in _NETWORKS and not given.network:
            given = given._replace(network=name, gbit_per_s=_gbit_per_s(name, number))
        elif name in _LINKS or name in _NETWORKS:
            raise UsageError(f"{raw} has two links of one kind. Give at most one of each, as in pcie+ib:200.")
        else:
            advice = "Give one interconnect, such as nvlink, pcie:4, ib:8x400 or pcie:4+ethernet:100."
            raise unknown("link", name, [*_LINKS, *_NETWORKS], advice)
    return given


def _node_size(name: str, text: str) -> int:
    if not (re.fullmatch("[0-9]{1,2}", text) and 1 <= int(text) <= 72):
        raise UsageError(
            f"{name}:{text} must give the number of GPUs in a node, from 1 to 72, as in {name}:4."
        )
    return int(text)


def _gbit_per_s(name: str, text: str) -> float:
    found = re.fullmatch(r"(?:([0-9]{1,2})x)?([0-9]{1,6}(?:\.[0-9]{1,3})?)", text)
    if not found or not (rate := int(found[1] or 1) * float(found[2])) or rate >= 10**6:
        raise UsageError(f"{name} needs a whole node's rate in Gbit/s, as in {name}:100 or {name}:8x400.")
    return rate
