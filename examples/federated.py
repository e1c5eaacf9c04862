"""Federated training on Flower: ratings and users' rows stay on their devices.

    python examples/federated.py --devices 4 --rounds 8

Flower's server and its clients talk gRPC on loopback, each client in a process of its own. A device
sends only the films' rows that its ratings changed, and gets back those that any device changed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import socket

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_LOG_LEVEL="ERROR", ORT_DISABLE_TELEMETRY="1")

import movielens
import numpy as np
from flwr.client import NumPyClient
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.compat.client.app import start_client
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg
from recommender import BATCH, build_model

import ort_optim as oo

SHARED = ("item_factors", "item_bias")


class Device(NumPyClient):
    """Has the ratings of every so-manieth user. A message is row numbers, and rows for `SHARED`."""

    def __init__(self, number: int, devices: int) -> None:
        parts = movielens.load_ratings()
        users, items = movielens.counts(*parts)
        own = (part.take(np.flatnonzero(part.users % devices == number)) for part in parts)
        self.train, self.test = (part._replace(users=part.users // devices) for part in own)
        model = build_model(-(-users // devices), items, 3.5, np.random.default_rng(0))
        self.trainer = oo.Trainer(model, oo.RowwiseAdagrad(lr=0.05), loss="loss", threads=1)
        self.random = np.random.default_rng(number)

    def fit(self, parameters: list[np.ndarray], config: dict) -> tuple[list[np.ndarray], int, dict]:
        """Sends what an epoch adds to the shared rows, and goes back to those that all have."""
        rows, tables = np.unique(self.train.items), [self.trainer.params[name] for name in SHARED]
        before = [table[rows] for table in tables]
        for b in self.train.batches(BATCH, self.random):
            self.trainer.step({"user": b.users, "item": b.items, "rating": b.ratings})
        changes = [table[rows] - old for table, old in zip(tables, before, strict=True)]
        for table, old in zip(tables, before, strict=True):
            table[rows] = old
        counts = np.bincount(self.train.items)[rows].astype(np.float32)
        return [rows, counts, *changes], len(self.train.items), {}

    def evaluate(self, parameters: list[np.ndarray], config: dict) -> tuple[float, int, dict]:
        """Takes up the round's changes, and scores its held-out ratings."""
        rows, *changes = parameters
        for name, change in zip(SHARED, changes, strict=True):
            self.trainer.params[name][rows] += change
        predicted = self.trainer.predict({"user": self.test.users, "item": self.test.items})
        return float(np.mean((predicted.clip(0.5, 5) - self.test.ratings) ** 2)), len(predicted), {}


class ChangedRows(FedAvg):
    """Averages each row's change over the devices that have one, by their numbers of ratings."""

    def configure_fit(self, server_round: int, parameters: object, client_manager: object) -> list:
        """The devices have the last round's changes already."""
        return super().configure_fit(server_round, ndarrays_to_parameters([]), client_manager)

    def aggregate_fit(self, server_round: int, results: list, failures: list) -> tuple:
        if failures:
            raise RuntimeError(f"a device failed in round {server_round}: {failures[0]}")
        messages = [parameters_to_ndarrays(result.parameters) for _, result in results]
        sent, counts, *changes = map(np.concatenate, zip(*messages, strict=True))
        rows, places = np.unique(sent, return_inverse=True)
        shares = counts / np.bincount(places, counts)[places].astype(np.float32)
        means = [np.zeros((len(rows), *change.shape[1:]), np.float32) for change in changes]
        for mean, change in zip(means, changes, strict=True):
            np.add.at(mean, places, (change.T * shares).T)
        print(f"round {server_round}: a device sent {len(sent) // len(results)} rows", flush=True)
        return ndarrays_to_parameters([rows, *means]), {}


def run_device(address: str, number: int, devices: int) -> None:
    client = Device(number, devices).to_client()
    start_client(server_address=address, client=client, insecure=True, max_wait_time=60)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()
    if args.devices < 1 or args.rounds < 1:
        parser.error("--devices and --rounds must be at least 1")

    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    context, count = multiprocessing.get_context("spawn"), args.devices
    devices = [
        context.Process(target=run_device, args=(address, number, count), daemon=True)
        for number in range(count)
    ]
    for device in devices:
        device.start()
    strategy = ChangedRows(
        min_fit_clients=count, min_evaluate_clients=count, min_available_clients=count,
        initial_parameters=ndarrays_to_parameters([]),
    )  # fmt: skip
    history = start_server(
        server_address=address, config=ServerConfig(args.rounds), strategy=strategy
    )
    for device in devices:
        device.join()

    train, test = movielens.load_ratings()
    baseline = np.sqrt(np.mean((train.ratings.mean() - test.ratings) ** 2))
    error = history.losses_distributed[-1][1] ** 0.5
    films = movielens.counts(train, test)[1]
    print(f"held-out RMSE {error:.4f} on {films} films; the mean scores {baseline:.4f}")


if __name__ == "__main__":
    main()
