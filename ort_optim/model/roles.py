"""Decide what becomes of each initializer, from the file and from the user's model_options."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from ort_optim import arguments
from ort_optim.model import adapters, branches, merges, modes, parameters, storage, ties
from ort_optim.model.adapters import Adapter, LoRA
from ort_optim.model.calls import Calls
from ort_optim.model.merges import Defect
from ort_optim.model.notes import Notes
from ort_optim.names import listed, select

PRECISIONS = ("float32", "tf32", "bfloat16", "float16")


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The options of `Trainer` that concern the model."""

    frozen: Sequence[str] = ()
    trainable: Sequence[str] = ()
    train_only: Sequence[str] | None = None
    untie: Sequence[str] = ()
    dense: Sequence[str] = ()
    batch_norm: str | None = None
    negative_ids: str = "raise"
    lora: LoRA | None = None
    recompute: bool = False
    precision: str = "float32"

    def __post_init__(self) -> None:
        arguments.choice("batch_norm", self.batch_norm, (None, "train", "frozen"))
        arguments.choice("negative_ids", self.negative_ids, ("raise", "wrap"))
        arguments.flag("recompute", self.recompute)
        arguments.choice("precision", self.precision, PRECISIONS)
        if not isinstance(self.lora, LoRA | None):
            raise TypeError(f"lora must be a LoRA(rank=8, ...), got {self.lora!r}")


@dataclass(frozen=True)
class Roles:
    """Which of a model's tensors train, are frozen, or are constants.

    Each initializer is in one of the first three. The two mappings give the reason.

    A checkpoint may be older than a decision, and the last five are what it needs to load.

    Attributes:
        once_trained: Those that an earlier release trained, and this one does not.
        added: Those that it did not train, and this one does.
        separated: For each that was part of another tensor then, that tensor.
        tied: The original of each copy that was a parameter of its own then.
        unadapted: The adapters of the output layers, which were among the default ones then.
    """

    trained: tuple[str, ...]
    frozen: Mapping[str, str]
    constants: Mapping[str, str]
    dense: frozenset[str]
    adapters: Sequence[Adapter]
    once_trained: frozenset[str]
    added: frozenset[str]
    separated: Mapping[str, str]
    tied: Mapping[str, str]
    unadapted: Sequence[str]


def decide(
    model: onnx.ModelProto, arrays: dict[str, np.ndarray], model_options: ModelOptions, seed: int
) -> Roles:
    """Separate, lift, tie and add what must be, in place, and decide what trains."""
    notes = Notes(model)
    if clashes := sorted(notes.inputs & arrays.keys()):
        raise ValueError(
            f"the exporter gave an input and a parameter the same name, {listed(clashes)}, which "
            "makes them one tensor; use ort_optim.torch.export, or give it other input_names="
        )
    hoisted = branches.hoist(model.graph, arrays)
    lifted = parameters.lift_constants(
        model, arrays, [*model_options.trainable, *(model_options.train_only or ())]
    )
    added, separated, defects = _restore(model, arrays)
    apart = select("untie", model_options.untie, arrays, "the initializers")
    twins = ties.find(model, arrays)
    copies = {name: tie for name, tie in twins.items() if apart.isdisjoint((name, tie.original))}
    untied = merges.untie(model, arrays, apart - twins.keys())
    defects |= merges.defects_of_keras(model, arrays)
    lora, body = model_options.lora, model.graph.node
    once_adaptable = {node.output[0] for node in body if node.op_type != "MatMulBnb4"}
    attached, unadapted = adapters.attach(model, arrays, lora, seed) if lora else ([], [])
    names = [*arrays, *(name for name in defects if name not in arrays)]
    floats = [name for name in names if name not in arrays or arrays[name].dtype in storage.FLOATS]

    def chosen(argument: str, patterns: Sequence[str], among: Sequence[str]) -> set[str]:
        """What names a tensor names its copies. A copy that is named alone stays apart."""
        kind = "the float initializers" if among is floats else "the initializers"
        found = select(argument, patterns, dict.fromkeys(among), kind, arrays)
        for name in [n for n, tie in copies.items() if n in found and tie.original not in found]:
            del copies[name]
        sources = untied | {name: tie.original for name, tie in copies.items()}
        return found | {name for name, source in sources.items() if source in found}

    named = chosen("trainable", model_options.trainable, floats)
    only = (
        None
        if model_options.train_only is None
        else chosen("train_only", model_options.train_only, floats)
    )
    excluded = chosen("frozen", model_options.frozen, names)
    dense = chosen("dense", model_options.dense, floats)
    wanted = named | {name for name in model_options.train_only or () if name in floats}
    new = {name for adapter in attached for name in (adapter.a, adapter.b)}
    later = [own for own in attached if own.plain and once_adaptable.isdisjoint(own.plain)]
    if attached:
        only, wanted = (only or set()) | named | new | notes.head, wanted | new
    by_value, by_use = parameters.by_value(model, arrays), parameters.by_use(model, arrays)
    constants = {n: why for n, why in (by_use | by_value).items() if n not in wanted | lifted}

    frozen = dict.fromkeys(notes.frozen - wanted - (only or set()), "requires no gradient")
    if only is not None:
        reason = "no adapter, and not in train_only=" if attached else "not in train_only="
        frozen |= {name: reason for name in names if name not in only}
    frozen = {name: why for name, why in frozen.items() if name not in constants}
    frozen |= dict.fromkeys(excluded, "in frozen=")
    accepted = {*frozen, *wanted, *(name for name in constants if name not in notes.updated)}
    # Freezing a layer's weights does not stop its batch statistics.
    folded = {name for name, defect in defects.items() if defect.option == "batch_norm"}
    accepted = accepted | folded if model_options.batch_norm == "frozen" else accepted - folded
    _refuse_defects(model, {name: own for name, own in defects.items() if name not in accepted})

    still = constants.keys() | frozen.keys()
    tied = {name: tie for name, tie in copies.items() if still.isdisjoint((name, tie.original))}
    ties.restore(model.graph, arrays, tied)
    demoted = constants.keys() - by_value.keys() - excluded | (still & {*copies, *separated})
    return Roles(
        tuple(name for name in arrays if name not in still),
        {name: frozen[name] for name in arrays if name in frozen},
        {name: why for name, why in constants.items() if name not in frozen},
        frozenset(dense),
        [replace(item, mergeable=False) if item.weight in tied else item for item in attached],
        frozenset(demoted),
        frozenset(
            {*hoisted, *lifted, *untied, *added, *(n for own in later for n in (own.a, own.b))}
        ),
        separated,
        {name: tie.original for name, tie in tied.items()},
        unadapted,
    )


def settled(model: onnx.ModelProto, arrays: dict[str, np.ndarray]) -> set[str]:
    """Undo an exporter's merges in place, while its notes still hold. Returns the parameters."""
    branches.hoist(model.graph, arrays)
    _refuse_defects(model, _restore(model, arrays)[2])
    return parameters.find(model, arrays)


def _restore(
    model: onnx.ModelProto, arrays: dict[str, np.ndarray]
) -> tuple[Collection[str], dict[str, str], dict[str, Defect]]:
    """Undo an exporter's merges in place.

    Returns `Roles.added`, `Roles.separated`, and what became of each tensor that is past saving.
    """
    added, calls = merges.separate_identities(model, arrays), Calls(model, arrays)
    earlier = onnx.ModelProto(producer_name=model.producer_name)
    earlier.graph.node.extend(model.graph.node if modes.normalizations(model.graph.node) else ())
    merges.separate_statistics(earlier, dict(arrays))
    before = [list(node.input) for node in earlier.graph.node or model.graph.node]
    if not Notes(model).is_ours:
        added += calls.restore_biases()
        calls.separate()
    merges.separate_statistics(model, arrays)
    separated = {
        new: old
        for node, inputs in zip(model.graph.node, before, strict=True)
        for new, old in zip(node.input, inputs, strict=False)
        if new != old
    }
    return added, separated, calls.defects()


def _refuse_defects(model: onnx.ModelProto, defects: Mapping[str, Defect]) -> None:
    if not defects:
        return
    name, (reason, option) = next(iter(defects.items()))
    names = [other for other, defect in defects.items() if defect.option == option]
    remedy = "Export with ort_optim.torch.export, or with optimize=False"
    if model.producer_name == "tf2onnx":
        remedy = "Add a little noise to each of the Keras model's weights, and convert it again"
    elif Notes(model).is_ours:
        remedy = "Export with its layer in evaluation mode"
    raise ValueError(
        f"this file would not train as its model does: {name!r} {reason}. {remedy}. To train the "
        f"file as it is, pass {option}={'frozen' if option == 'batch_norm' else names!r}"
    )
