"""Drive a graph from its metadata alone, as a host in another language would."""

import json

import numpy as np


def contract_of(model):
    return json.loads({entry.key: entry.value for entry in model.metadata_props}["ort_optim"])


class Driver:
    """`run(feeds)` returns the graph's outputs by name."""

    def __init__(self, model, weights, run):
        self.contract, self.run, self.taken = contract_of(model), run, 0
        self.entries = {entry["name"]: entry for entry in self.contract["parameters"]}
        self.tensors = {}
        for name, entry in self.entries.items():
            self.tensors[entry["weights"]["input"]] = weights[name]
            for slot in entry["state"].values():
                start = weights[name] if slot["initial"] == "weights" else slot["initial"]
                shape = weights[name].shape[: len(slot["shape"])]
                self.tensors[slot["input"]] = np.broadcast_to(start, shape).astype(slot["dtype"])

    def step(self, grads, **scalars):
        """Returns the status."""
        feeds = dict(self.tensors)
        scalars = {"step": self.taken + 1, "seed": 0, "loss_scale": 1.0} | scalars
        for role, name in self.contract["inputs"].items():
            feeds[name] = np.array(scalars[role], np.float32 if role == "loss_scale" else np.int64)
        for group in self.contract["groups"]:
            for role, name in group["inputs"].items():
                feeds[name] = np.array(scalars.get(role, group[role]), np.float32)
        for name, entry in self.entries.items():
            for role, input_name in entry["gradient"]["inputs"].items():
                value = getattr(grads[name], role, grads[name])
                integer = role in ("indices", "offsets")
                feeds[input_name] = np.asarray(value, np.int64 if integer else np.float32)
        if lent := self.contract.get("lent"):  # `native_hosts.runner` lends these.
            feeds[lent["input"]] = np.array(0, np.int64)
            for name, role in lent["arrays"]:
                dtype = np.int64 if role in ("indices", "offsets") else np.float32
                feeds[f"lent/{role}/{name}"] = np.asarray(
                    getattr(grads[name], role, grads[name]), dtype
                )
        outputs = self.run(feeds)
        for tensor in updated_tensors(self.contract):
            self.tensors[tensor["input"]] = outputs[tensor["output"] or tensor["input"]]
        status = int(outputs[self.contract["status"]])
        self.taken += not status
        return status

    def weights(self, name):
        return self.tensors[self.entries[name]["weights"]["input"]]

    def assert_matches(self, name, reference, tolerance=1e-4):
        close = {"rtol": tolerance, "atol": tolerance, "err_msg": name}
        np.testing.assert_allclose(self.weights(name), reference.weights, **close)
        for slot, expected in reference.state.items():
            actual = self.tensors[self.entries[name]["state"][slot]["input"]]
            np.testing.assert_allclose(actual, expected.reshape(actual.shape), **close)


def updated_tensors(contract):
    return [t for p in contract["parameters"] for t in (p["weights"], *p["state"].values())]
