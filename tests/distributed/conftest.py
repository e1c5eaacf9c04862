import os
import pickle
from types import SimpleNamespace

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


class Sent:
    """Stands for a reference. Each reader gets a read-only copy, as from Ray's object store."""

    def __init__(self, value):
        self.buffers = []
        self.data = pickle.dumps(value, 5, buffer_callback=lambda b: self.buffers.append(bytes(b)))

    def get(self):
        return pickle.loads(self.data, buffers=self.buffers)


class Direct:
    """Stands for the handle of an actor that lives in this process."""

    def __init__(self, kind, actor=None, returns=1):
        self._kind, self._actor, self._returns, self.receive = kind, actor, returns, self

    def options(self, num_returns=1, **_):
        return Direct(self._kind, self._actor, num_returns)

    def remote(self, *arguments):
        given = [(x if isinstance(x, Sent) else Sent(x)).get() for x in arguments]
        if self._actor is None:
            return Direct(self._kind, self._kind(*given))
        result = self._actor.receive(*given)
        assert self._returns == 1 or len(result) == self._returns
        return Sent(result) if self._returns == 1 else list(map(Sent, result))


@pytest.fixture
def in_process(monkeypatch):
    """The real workers and shards, without Ray between them: an actor takes seconds to start."""
    pytest.importorskip("ray")
    from ort_optim.distributed import actors, datasets, trainer, worker_pool

    def get(sent):
        return [own.get() for own in sent] if isinstance(sent, list) else sent.get()

    ray = SimpleNamespace(remote=Direct, ObjectRef=Sent, put=Sent, get=get, is_initialized=bool)
    ray.wait = lambda *_, **__: None
    for module in (actors, datasets, worker_pool):
        monkeypatch.setattr(module, "ray", ray)
    monkeypatch.setattr(trainer, "join_or_start", dict)
    return ray
