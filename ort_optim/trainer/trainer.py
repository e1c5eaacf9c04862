"""Train an ONNX inference model on the ordinary `onnxruntime` package."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, ClassVar

import numpy as np

from ort_optim import arguments, interrupts
from ort_optim.atomic import FilePath
from ort_optim.autodiff import Rows
from ort_optim.autodiff.criteria import ARRAYS, OWN, Losses, as_losses, resolve, with_inputs_of
from ort_optim.autodiff.forward import prepared
from ort_optim.bundle.folder import Bundle
from ort_optim.checkpoint.contents import Untrained, fingerprint
from ort_optim.checkpoint.matching import LoadOptions
from ort_optim.checkpoint.migration import OtherRolesError
from ort_optim.checkpoint.ort_training import is_ort_checkpoint
from ort_optim.checkpoint.saved import checked_place
from ort_optim.devices import ort
from ort_optim.devices.base import Device
from ort_optim.graph.checks import StepOptions
from ort_optim.graph.groups import Rules
from ort_optim.graph.scaler import FIRST_SCALE
from ort_optim.model.adapters import LoRA
from ort_optim.model.notes import lora_scales
from ort_optim.model.recovery import Forward
from ort_optim.model.roles import ModelOptions
from ort_optim.model.storage import Source, aligned_copy
from ort_optim.names import listed
from ort_optim.program.objective import Objective
from ort_optim.runtime.arrays import Arrays
from ort_optim.runtime.controls import Controls
from ort_optim.runtime.gradients import SparseGrad
from ort_optim.runtime.runner import Results
from ort_optim.runtime.selection import check_precision, choose_library, open_device
from ort_optim.runtime.sessions import Sessions
from ort_optim.runtime.store import Storage, Store
from ort_optim.runtime.tensors import moved_to
from ort_optim.runtime.watched import writable
from ort_optim.tables.keys import Keys
from ort_optim.tables.placement import Placement, TableOptions
from ort_optim.trainer import adapter_files, exporting, fitting, ort_runs, predictions, summary
from ort_optim.trainer.data import Feeding, explaining
from ort_optim.trainer.engine import Engine
from ort_optim.trainer.metrics import Metrics
from ort_optim.trainer.plans import Batch, Plans

# For a plain step, the gradients, their update and an evaluation, and for predictions.
_POOLS = 4 + predictions.POOLS


class Trainer(Controls):
    """Runs forward pass, loss, backward pass and update as one graph.

    `model` is an inference model, its bytes or its path, and is left as it is. `rules` is one
    rule, or a mapping from name patterns to rules where the first match wins. A table that only
    `Gather` reads is updated sparsely.

    loss: a name such as `"cross_entropy"`, a `Loss`, a scalar output, a function, or a list.
    accumulate: how many calls of `step` make one update.
    lora: train low-rank adapters, and leave the model's own weights frozen.
    recompute: keep only each block's input for the backward pass, and compute the rest again.
    precision: of the products in training: `"float32"`, `"tf32"`, `"bfloat16"` or `"float16"`.
    frozen: names or globs of initializers not to train.
    trainable: initializers or `Constant` nodes to train although they look like constants.
    train_only: train none but these; `frozen` still subtracts.
    untie: initializers that are not to be shared: each reader gets a copy, and a copy stays apart.
    dense: tables to give a dense gradient, so that decay and momentum reach every row.
    batch_norm: `"train"` or `"frozen"`; by default, each node's `training_mode` decides.
    negative_ids: `"raise"` refuses a batch that has one; `"wrap"` counts it from the table's end.
    keys: the tables that take raw ids, as `{"items": Keys()}`.
    table_dir: a folder on whose disk the tables and their state lie while the trainer lives.
    host_tables: tables that stay on the host, while the rest runs on a GPU.
    pad_side: `"left"` or `"right"`, for lists of unequal length. By default, left just if the
        model reads its sequences' last position.
    output: the prediction, if the model has several outputs.
    class_axis: where the classes are, for cross entropy; by default, where the last layer has them.
    device: `"cpu"`, `"cuda"`, `"cuda:N"` or `"webgpu"`.
    kernels: `"fused"`, `"portable"`, or `"auto"`, which warns if it must take the latter.
    threads: how many work on a step; by default, one a core.
    nonfinite: what a NaN or infinite loss, gradient or rate does: `"raise"`, `"skip"` or `"allow"`.
    clip_norm, clip_value: limits on the global norm, and on each element, of the gradients.
    loss_scale: what gradients are multiplied by in the backward pass, and divided by after it.
    seed: for dropout, adapters and stochastic rounding.
    cuda_graph: capture the step once for each set of shapes, and replay it.
    state: arrays to use in place of fresh state, as `{"items": {"sum": array}}`.
    """

    _FIXED = (
        *Controls._FIXED,
        *(f.name for f in fields(ModelOptions)),
        *(f.name for f in fields(TableOptions)),
        "loss",
        "pad_side",
        "output",
        "class_axis",
        "accumulate",
    )

    def __init__(
        self,
        model: Source,
        rules: Rules,
        *,
        loss: Losses = "mse",
        accumulate: int = 1,
        lora: LoRA | None = None,
        recompute: bool = False,
        precision: str = "float32",
        frozen: Sequence[str] = (),
        trainable: Sequence[str] = (),
        train_only: Sequence[str] | None = None,
        untie: Sequence[str] = (),
        dense: Sequence[str] = (),
        batch_norm: str | None = None,
        negative_ids: str = "raise",
        keys: Mapping[str, Keys] | None = None,
        table_dir: FilePath | None = None,
        host_tables: Sequence[str] = (),
        pad_side: str | None = None,
        output: str | None = None,
        class_axis: int | None = None,
        device: str = "cpu",
        kernels: str = "auto",
        threads: int | None = None,
        nonfinite: str = "raise",
        clip_norm: float | None = None,
        clip_value: float | None = None,
        loss_scale: float | None = None,
        seed: int = 0,
        cuda_graph: bool = False,
        state: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        given: dict[str, Any] = {name: value for name, value in locals().items() if name != "self"}
        opened = open_device(device)
        computing = self._computing(opened)
        adaptive = (precision, computing) == ("float16", "cuda")
        options = StepOptions(nonfinite, clip_norm, clip_value, adaptive=adaptive)
        loss_scale = FIRST_SCALE if adaptive and loss_scale is None else loss_scale
        model_options = ModelOptions(
            frozen=frozen, trainable=trainable, train_only=train_only, untie=untie, dense=dense,
            batch_norm=batch_norm, negative_ids=negative_ids, lora=lora, recompute=recompute,
            precision=precision,
        )  # fmt: skip
        if isinstance(state, Mapping):  # It may be another trainer's.
            state = {
                name: {slot: writable(a) for slot, a in own.items()}
                if isinstance(own, Mapping)
                else own
                for name, own in state.items()
            }
        self._accumulate = arguments.integer("accumulate", accumulate, at_least=1)
        seed = arguments.integer("seed", seed)
        table_options = TableOptions({} if keys is None else keys, table_dir, host_tables)
        placed = bool(table_options) or self._SHARDED
        forward = prepared(
            model, model_options, loadable=True, seed=seed, lazily=placed, infer=ort.output_types,
            device=computing,
            whole_sequences=any(own.kind == "next_token" for own in as_losses(loss)),
        )  # fmt: skip
        forward = with_inputs_of(forward, loss)
        if self._SHARDED and any(own.arrays for own in as_losses(loss)):
            raise ValueError("a loss on arrays cannot run on workers; use Trainer")
        roles = forward.roles  # A checkpoint may need others; see `_load`.
        self._arguments = given if (roles.tied or roles.unadapted) and not self._SHARDED else None
        base = _fingerprints(forward)
        placement, criteria = None, resolve(forward, loss, output, class_axis)
        if placed:
            read = [name for own in criteria for name in own.reads]
            placement = Placement(forward, table_options, opened.kind == "cpu", self._SHARDED, read)
            forward = placement.forward
            if cuda_graph and placement.outside:
                raise ValueError(
                    f"cuda_graph=True cannot capture a step on {listed(placement.outside)}, whose "
                    "rows are found on the host for each batch"
                )
            moved = {
                *placement.keys,
                *placement.filed,
                *(placement.compact if self._SHARDED else ()),
            }
            for name in sorted(moved.intersection(state or ())):
                raise ValueError(
                    f"the state of {name!r} cannot stay in the arrays of state=, since it grows, "
                    f"or lies in files or on shards; copy it in with state[{name!r}][slot] = values"
                )
        side = arguments.choice("pad_side", pad_side, (None, "left", "right"))
        feeding = Feeding(opened, placement, side)
        self._plans, self._criteria = Plans(Objective(forward, criteria), feeding), criteria

        storage = self._storage(placement) if placement else Storage()
        weights, homes = forward.weights, storage.homes
        weights |= {
            n: aligned_copy(a)
            for n, a in weights.items()
            if isinstance(a, np.memmap) and n not in homes
        }
        params = {name: weights[name] for name in self._plans.trained}
        fixed = {
            name: moved_to(homes[name], array)
            if name in homes
            else opened.adopt(f"weight {name!r}", array)
            for name, array in weights.items()
            if name not in params
        }
        moving = forward.training.statistics.keys() & fixed.keys()
        untrained = Untrained(
            fixed, moving, roles.once_trained, roles.added, roles.separated, roles.tied,
            roles.unadapted, base, lora_scales(forward.skeleton),
        )  # fmt: skip
        store = Store(
            params, rules, opened, options, seed=seed, loss_scale=loss_scale, state=state,
            untrained=untrained, storage=storage,
        )  # fmt: skip
        for name in homes:  # From here on, only its shape and type are asked for.
            weights[name] = np.broadcast_to(np.zeros((), weights[name].dtype), weights[name].shape)
        library = choose_library(kernels, opened, store.groups)
        check_precision(precision, computing, library)
        sessions = Sessions(opened, library, threads, cuda_graph, pools=_POOLS)
        self._store, self._sessions, self._forward = store, sessions, forward

        self._tables = {
            node.name: node.input[0]
            for node in (*forward.model.graph.node, *forward.training.graph.node)
            if node.op_type.startswith("Gather") and node.input[0] in forward.weights
        } | {f"the bags of {bag.table}": bag.table for bag in forward.training.bags.values()}
        self._outputs = [value.name for value in forward.model.graph.output]
        arguments.choice("output", output, [None, *self._outputs])
        own = [c.outputs[0] for c in self._criteria if c.kind == OWN]
        named = [output, *(c.outputs[0] for c in self._criteria), *self._outputs]
        self._prediction = [*(name for name in named if name and name not in own), *own][0]
        self._engine = self._engine_for(forward, placement, store, sessions)
        self._predictions = predictions.Predictions(self._engine, feeding)

    # What a trainer on several machines does otherwise.
    _SHARDED: ClassVar[bool] = False

    def _computing(self, opened: Device) -> str:
        """The kind of device that the model runs on."""
        return opened.kind

    def _storage(self, placement: Placement) -> Storage:
        return Storage(placement.homes())

    def _engine_for(self, *parts: Any) -> Engine:
        return Engine(*parts)

    @property
    def losses(self) -> dict[str, float]:
        """Each loss of the latest batch, before its weight, by the name of its output."""
        return dict(self._engine.losses)

    @property
    def params(self) -> Arrays:
        """The trained and the frozen weights, and any statistics that move, by name.

        Assigning to a name copies into its array. Later checkpoints hold what you write.
        """
        shown = self._forward.roles.frozen.keys() | self._store.untrained.saved
        shown |= self._forward.roles.once_trained
        store = self._store
        hidden = store.untrained.tensors.keys() - shown
        buffers = ChainMap(store.untrained.tensors, store.tensors.weights)
        return Arrays("params", buffers, store, hidden=hidden)

    def ids(self, table: str) -> np.ndarray:
        """The raw ids of a table in `keys`: the first has row 0 of `params[table]`, and so on."""
        keys = self._engine.outside.keys
        if table not in keys:
            raise ValueError(
                f"{table!r} takes no raw ids; those in keys= are {listed(keys) or 'none'}"
            )
        with self._store.lock, self._store.reading():
            return keys[table].known.ids.copy()

    def summary(self) -> str:
        """What trains, under which rule and with which gradient; what does not; layers; memory."""
        store, plan = self._store, self._plans.latest
        kinds = dict.fromkeys(store.shapes, "sparse or dense, as the first batch will show")
        if plan is not None:
            kinds = summary.gradient_kinds(plan.objective.outline)
        rules = {
            name: f"{type(group.rule).__name__} ({group.pattern})"
            for group in store.groups
            for name in group.names
        }
        state = sum(b.nbytes for slots in store.tensors.state.values() for b in slots.values())
        tensors = summary.tensor_roles(self._forward, kinds)
        if placement := self._engine.outside.placement:
            for name, note in placement.notes().items():
                shape, size = store.tensor(name).shape, store.tensor(name).nbytes
                note = f"{tensors[name]['note']}; {note}"
                tensors[name] |= {"shape": list(shape), "bytes": size, "note": note}
        text = [
            *summary.layer_lines(self._forward, self._criteria),
            *summary.lines(tensors, rules, state),
        ]
        return summary.Summary("\n".join(text).strip())

    def step(self, inputs: Any, target: Any = None, sample_weight: Any = None) -> float:
        """Train on one batch, and return its loss before the update.

        `inputs` is a dictionary of arrays, a data frame, an Arrow table or a tokenizer's output.
        `target` and `sample_weight` are arrays or names of its columns; for several losses, a
        dictionary of those by output.

        A step is all or nothing. One that `nonfinite="skip"` leaves out adds to `skipped_steps`.
        """
        return self._step(inputs, target, sample_weight)[0]

    def _batch(self, inputs: Any, target: Any, sample_weight: Any) -> Batch:
        return self._plans.batch(inputs, target, sample_weight, self._predictions.ranks)

    def _step(self, inputs: Any, target: Any, sample_weight: Any) -> tuple[float, Batch]:
        store = self._store
        if self._arguments:  # It may hold a whole model.
            self._arguments = None
        with store.lock, store.writing(), explaining(self._tables):
            batch = self._batch(inputs, target, sample_weight)
            return self._engine.step(self._for_training(batch), self._accumulate), batch

    def _for_training(self, batch: Batch) -> Batch:
        if not self._SHARDED:
            batch.plan.footprint.require_room(batch.feeds)
        return self._engine.with_array_losses(batch, training=True)

    def evaluate(
        self, inputs: Any, target: Any = None, sample_weight: Any = None, *, slow: bool = False
    ) -> float:
        """The loss of a batch in evaluation mode. Nothing changes."""
        results = self._evaluate(inputs, target, sample_weight, slow)[0]
        if results is None:
            raise ValueError("the batch is empty, so it has no loss")
        return float(results["loss"])

    def _evaluate(
        self, inputs: Any, target: Any, sample_weight: Any, slow: bool = False, scored: bool = False
    ) -> tuple[Results | None, Batch]:
        with self._store.lock, self._store.reading(), explaining(self._tables):
            batch = self._batch(inputs, target, sample_weight)
            batch, role = (
                self._engine.with_array_losses(batch, False, slow),
                "score" if scored else "evaluate",
            )
            return None if batch.is_empty() else self._engine.run(role, batch, slow), batch

    def gradients(
        self, inputs: Any, target: Any = None, sample_weight: Any = None
    ) -> tuple[float, dict[str, np.ndarray | SparseGrad]]:
        """The loss and the gradients that `step` would use, before clipping. Nothing changes.

        The gradient of a table in `keys` has raw ids as its indices. `apply` finds their rows.
        """
        store = self._store
        with store.lock, store.writing() if store.keys else store.reading():
            store.require_ready()
            with explaining(self._tables):
                batch = self._for_training(self._batch(inputs, target, sample_weight))
                return (0.0, {}) if batch.is_empty() else self._engine.gradients(batch)

    def apply(self, grads: Mapping[str, Any] | None = None) -> bool:
        """Take a step on `grads`, or else on the micro-batches so far. Returns whether it did.

        Running statistics move as the latest call of `gradients` found them.
        """
        with self._store.lock, self._store.writing():
            return self._engine.apply(grads)

    def fit(
        self,
        batches: fitting.Batches,
        *,
        epochs: int = 1,
        validation: fitting.Batches | None = None,
        metrics: Any = (),
        patience: int | None = None,
        monitor: str = "val_loss",
        mode: str | None = None,
        checkpoint: FilePath | None = None,
        checkpoint_every: int | None = None,
        callback: Callable[[int, dict[str, float]], object] | None = None,
        on_step: Callable[[int, float], object] | None = None,
    ) -> dict[str, list[float]]:
        """Train for `epochs`, and return a list with a value an epoch for each measure.

        batches, validation: an iterable of the arguments of `step`, or a function from the
            epoch's number, from 0, to one.
        metrics: of the validation data: `"accuracy"`, `"auc"`, `"rmse"`, `"log_loss"`,
            `"recall@K"`, `"ndcg@K"`, `"mrr"`, or functions of `(prediction, target)`; for several
            losses, a dictionary of those by output.
        patience: stop after so many epochs without a better `monitor`; end on the best weights.
        monitor: the measure that says which epoch is best. With a `-` first, it is the highest.
        mode: `"min"` or `"max"`, which a measure of your own needs: whether its lowest is best.
        checkpoint: a file to save after each epoch, and to resume from if it is there.
        checkpoint_every: also save after every so many batches.
        callback: is called after each epoch with its number and its measures.
        on_step: is called after each step with `step_count` and the step's loss.
        """
        loop = fitting.Loop(
            self._store, self._step, self._evaluate, self._batch, self.apply,
            Metrics(metrics, self._criteria), patience, monitor, mode, checkpoint,
            checkpoint_every, self._engine.outside.placement, on_step,
        )  # fmt: skip
        try:
            return loop.run(batches, validation, epochs, callback)
        except OtherRolesError:
            assert checkpoint is not None
            self.load(checkpoint)
            return replace(loop, store=self._store).run(batches, validation, epochs, callback)

    def _load(self, path: FilePath, options: LoadOptions) -> dict[str, str]:
        """A new trainer opens its model again, for a checkpoint that needs other options."""
        if is_ort_checkpoint(place := checked_place(path)):
            gradients = self._plans.latest.objective.outline.gradients if self._plans.latest else {}
            sparse = [name for name, g in gradients.items() if isinstance(g, Rows)]
            ort_runs.load(self._store, self._forward, sparse, place, options)
            return {}
        try:
            return super()._load(path, options)
        except OtherRolesError as error:
            if self._arguments is None or any(self._store.version()):
                raise
            given = {**self._arguments, "untie": [*self._arguments["untie"], *error.copies]}
            if error.adapters:
                given["lora"] = replace(given["lora"], targets=["*"])
        other, store = Trainer(**given), self._store
        other._store.options = store.options
        other._store.resume(store.contents().progress)
        left_out = other._load(path, options)
        vars(self).update(vars(other))
        return left_out

    def predict(self, inputs: Any, output: str | None = None, *, slow: bool = False) -> np.ndarray:
        """The prediction, or another `output`, from the current weights.

        With `slow=True`, tables under the ensemble rule are read from their slow copies.
        """
        store, output = self._store, output or self._prediction
        arguments.choice("output", output, self._outputs)
        with store.lock, store.reading(), explaining(self._tables):
            return self._predictions.run(output, self._plans.completed(inputs), slow)

    def export(
        self,
        path: FilePath,
        *,
        outputs: Sequence[str] | None = None,
        tables: str | None = None,
        part: str | None = None,
        slow: bool = False,
    ) -> None:
        """Write the evaluation model with the current weights, past 2 GB into `<path>.data`.

        With `outputs` it has only those, and only the inputs that they need. Of a model from
        `joined`, `part` is `"encoder"` or `"decoder"`, for a file like the one that was given.
        With `tables="int8"` or `"int4"`, each row of a table has a scale and an offset.
        """
        with self._store.lock, self._store.reading():
            exporting.export(self._engine, path, outputs, slow, part, tables)

    def export_adapter(
        self,
        path: FilePath,
        *,
        base: FilePath | None = None,
        rename: Callable[[str], str] | None = None,
    ) -> None:
        """Write the adapters, and whatever else trains: a folder for PEFT, or an `.onnx_adapter`.

        base: for the latter, where to write the model that ORT's `LoraAdapter` runs it on.
        rename: for PEFT, from the file's name for a module to PyTorch's, if the two differ.
        """
        with self._store.lock, self._store.reading():
            adapter_files.export(self._engine, path, base, rename)

    def load_adapter(self, path: FilePath, *, rename: Callable[[str], str] | None = None) -> None:
        """Take the weights that PEFT or `export_adapter` wrote. The rules' state stays as it is."""
        with self._store.lock:
            with self._store.reading():
                values = adapter_files.read(self._engine, path, rename)

            def assign() -> None:
                for name, array in values.items():
                    self.params[name] = array

            interrupts.uninterrupted(assign)

    def bundle(
        self, folder: FilePath, *, outputs: Sequence[str] | None = None, example: Any = None
    ) -> None:
        """Write all that the JavaScript and C++ hosts need to go on from here.

        outputs: those that a host can predict, and that its exported model has.
        example: a batch, as for `fit`, if hosts are to give sample weights or soft labels; or,
            for `"next_token"`, anything other than ids and their mask.
        """
        placement = self._engine.outside.placement
        if placement and placement.keys:
            raise ValueError(
                f"a bundle cannot carry the raw ids of {listed(placement.keys)}; leave out keys=, "
                "and give the host row numbers"
            )
        if any(own.kind == ARRAYS for own in self._criteria):
            raise ValueError("a bundle cannot carry a loss on arrays, which is Python code")
        with self._store.lock, self._store.reading(), explaining(self._tables):
            plan = self._plans.usual
            if example is not None:
                plan = self._batch(*fitting.unpacked(example)).plan
            if plan is None:
                raise ValueError("only a batch tells the ranks in this model; pass example=")
            uncut = placement.sites.forward if placement else self._forward
            given = None if example is None else fitting.unpacked(example)[:2]
            objective = self._plans.for_hosts(replace(plan.objective, forward=uncut), given)
            Bundle(
                self._store, objective, self._accumulate, self._prediction, outputs, self._tables
            ).write(folder)


def _fingerprints(forward: Forward) -> dict[str, str]:
    """A hash of each weight that stays as the model has it, quantized ones under adapters too."""
    arrays, roles = forward.weights | forward.constants, forward.roles
    names = [*roles.frozen, *(a.weight for a in roles.adapters if a.weight in roles.constants)]
    return {name: fingerprint(arrays[name]) for name in names}
