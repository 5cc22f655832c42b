"""Many hosts as one: `with Cluster(key=...) as cluster, cluster.sandbox() as box`. docs/cluster.md is the manual."""

from importlib.util import find_spec

if not find_spec("websockets"):
    raise ImportError("sandpool.cluster needs the package websockets; install sandpool with its extra [cluster]")

from .blocking import Cluster
from .cluster import AsyncCluster
from .nodes import NodeInfo
from .nomad import Nomad
from .volumes import NodeVolume

__all__ = ["AsyncCluster", "Cluster", "NodeInfo", "NodeVolume", "Nomad"]
