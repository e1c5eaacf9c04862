import os

import pytest
from loopback import QUIET, only_loopback

os.environ.update(QUIET)  # Ray reads them when it is imported.


@pytest.fixture(scope="module")
def cluster():
    """Three nodes on this machine."""
    ray = pytest.importorskip("ray")
    from ray.cluster_utils import Cluster

    with only_loopback():
        nodes = Cluster()
        try:
            for number in range(3):
                options = {"include_dashboard": False} if number == 0 else {}
                nodes.add_node(num_cpus=1, object_store_memory=100 << 20, **options)
            ray.init(nodes.address, log_to_driver=False)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()
