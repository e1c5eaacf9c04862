"""What a user asks to be minimized, and its meaning for one model."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, TypeAlias

import numpy as np
import onnx

from ort_optim import arguments
from ort_optim.ir import edges
from ort_optim.model import storage, text_inputs
from ort_optim.model.recovery import Forward
from ort_optim.recorder import Recorder, Tensor

# Each built-in loss, with its options.
_OPTIONS = {
    "mse": (),
    "bce_with_logits": ("pos_weight", "label_smoothing"),
    "cross_entropy": ("class_weight", "label_smoothing"),
    "next_token": ("label_smoothing",),
    "ctc": ("blank", "lengths"),
    "l1": (),
    "huber": ("delta",),
    "bpr": (),
    "in_batch_softmax": ("temperature", "label_smoothing", "pairs", "items", "frequencies"),
}
LOSSES = tuple(_OPTIONS)
RANKING = ("bpr", "in_batch_softmax")  # They take no target, and may take two outputs.
OWN, FUNCTION, ARRAYS = "an output", "a function", "a function of arrays"  # The other kinds.


@dataclass(frozen=True)
class Loss:
    """A loss with options. Each built-in one is a mean, as in `torch.nn.functional`.

    kind: one of `autodiff.LOSSES`, the name of a scalar output, or a function of recorded
        tensors: `(prediction, target)`, or `(prediction)`, with an argument for each `output`.
        Its keyword-only arguments without defaults get the model's inputs of those names.
    output: the prediction. `"bpr"`, `"in_batch_softmax"` and a function also take several.
    weight: its factor in the total.
    class_weight: for `"cross_entropy"`, a weight for each class.
    label_smoothing: the share of each target that is spread evenly over the classes.
    pos_weight: for `"bce_with_logits"`, the weight of positives: one, or one for each column.
    delta: where `"huber"` turns from quadratic to linear.
    temperature: what `"in_batch_softmax"` divides its scores by.
    pairs: for `"in_batch_softmax"` on one encoder: the batch's second half matches its first.
    items: for `"in_batch_softmax"`, the entry of a batch that has each candidate's id. A query's
        own item is then no negative for it. By default, the second output's only input, if any.
    frequencies: for that loss, the entry that says how often each candidate is sampled, as a count
        or a probability. Its logarithm is taken off the candidate's scores.
    blank: the class of `"ctc"` that stands for no label.
    lengths: for `"ctc"`, the output or the entry of a batch that has each sample's frames.
    arrays: the function takes NumPy arrays, and returns the loss and the prediction's gradient.
    """

    kind: str | Callable[..., Any]
    _: KW_ONLY
    output: str | Sequence[str] | None = None
    weight: float = 1.0
    class_weight: Any = None
    label_smoothing: float = 0.0
    pos_weight: Any = None
    delta: float = 1.0
    temperature: float = 1.0
    pairs: bool = False
    items: str | None = None
    frequencies: str | None = None
    blank: int = 0
    lengths: str | None = None
    arrays: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) and not callable(self.kind):
            raise TypeError(f"a loss must be a name, a function or a Loss, got {self.kind!r}")
        checked = {
            "weight": arguments.number("weight", self.weight),
            "class_weight": _weights("class_weight", self.class_weight),
            "label_smoothing": arguments.number("label_smoothing", self.label_smoothing, at_most=1),
            "pos_weight": _weights("pos_weight", self.pos_weight),
            "delta": arguments.number("delta", self.delta, positive=True),
            "temperature": arguments.number("temperature", self.temperature, positive=True),
            "pairs": arguments.flag("pairs", self.pairs),
            "blank": arguments.integer("blank", self.blank),
            "arrays": arguments.flag("arrays", self.arrays),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        allowed = _OPTIONS.get(self.kind, ()) if isinstance(self.kind, str) else ("arrays",)
        for option in fields(self)[3:]:
            if getattr(self, option.name) != option.default and option.name not in allowed:
                takers = " and ".join(repr(k) for k, o in _OPTIONS.items() if option.name in o)
                takers = takers or "a function"
                raise ValueError(f"{option.name} is an option of {takers}, not of {self.kind!r}")


def _weights(name: str, given: Any) -> tuple[float, ...] | None:
    if given is None:
        return None
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, dict) or np.ndim(given) > 1 or not np.size(given):
        raise TypeError(
            f"{name} must be a list of numbers, in the order of the classes, got {given!r}"
        )
    return tuple(arguments.number(name, value) for value in (given if np.ndim(given) else [given]))


Losses: TypeAlias = (
    "str | Loss | Callable[..., Tensor] | Sequence[str | Loss | Callable[..., Tensor]]"
)


@dataclass(frozen=True)
class Criterion:
    """One loss of one model. `kind` is a built-in one, `OWN`, `FUNCTION` or `ARRAYS`."""

    name: str
    kind: str
    options: Loss
    outputs: tuple[str, ...]
    class_axis: int | None  # None if nothing tells, which will do up to rank 2.
    takes_target: bool
    reads: tuple[str, ...] = ()  # Inputs: the ids and mask of "next_token", or the items' ids.
    # The rest follows the batch.
    soft: bool = False  # Its target holds probabilities of classes.
    target_rank: int | None = None  # For a function, unless the target is like the prediction.
    weight_rank: int | None = None  # That of the sample weights, if there are any.

    @property
    def axis(self) -> int:
        """The axis of the classes, in a loss that has been recorded."""
        return -1 if self.class_axis is None else self.class_axis


def as_losses(loss: Losses) -> list[Loss]:
    given: Sequence[Any] = loss if isinstance(loss, list | tuple) else [loss]
    return [item if isinstance(item, Loss) else Loss(item) for item in given]


def with_inputs_of(forward: Forward, loss: Losses) -> Forward:
    """The model with any further inputs that only a loss reads."""
    losses, (integer, real) = as_losses(loss), (onnx.TensorProto.INT64, onnx.TensorProto.FLOAT)
    added = {name: (integer, 1) for own in losses for name in (own.lengths, own.items) if name}
    added |= {own.frequencies: (real, 1) for own in losses if own.frequencies}
    if any(item.kind == "next_token" for item in losses):
        added[text_inputs.mask_of(text_inputs.tokens(forward.inputs))] = integer, 2
    taken = {value.name for value in (*forward.inputs, *forward.model.graph.output)}
    declared = [
        onnx.helper.make_tensor_value_info(name, kind, [None] * rank)
        for name, (kind, rank) in added.items()
        if name not in taken
    ]
    return forward.with_inputs(declared) if declared else forward


def resolve(
    forward: Forward, loss: Losses, output: str | None, class_axis: int | None
) -> tuple[Criterion, ...]:
    """`output` is the prediction of each loss that names none."""
    if class_axis is not None:
        class_axis = arguments.integer("class_axis", class_axis, at_least=-32, at_most=32)
    if not (losses := as_losses(loss)):
        raise ValueError("loss is an empty list")
    types = {value.name: value.type for value in forward.model.graph.output}
    names = list(types)
    kinds = [_kind(item, types) for item in losses]
    own = [item.kind for item, kind in zip(losses, kinds, strict=True) if kind == OWN]
    if len(own) == len(losses) and output not in (None, *own):
        raise ValueError(f"output={output!r} has no use when the loss is the output {own[0]!r}")
    floats = [n for n in names if types[n].tensor_type.elem_type in storage.FLOAT_TYPES]
    candidates = [n for n in floats if n not in own and not text_inputs.is_cache(n)] or names
    candidates = ["logits"] if "next_token" in kinds and "logits" in names else candidates
    inputs = [value.name for value in forward.inputs]

    criteria, taken = [], Recorder()
    for item, kind in zip(losses, kinds, strict=True):
        chosen = item.kind if kind == OWN else output if item.output is None else item.output
        if chosen is None and len(candidates) > 1:
            raise ValueError(f"the model has the outputs {names}; name the prediction with output=")
        chosen = candidates[0] if chosen is None else chosen
        several = chosen if isinstance(chosen, list | tuple) else [chosen]
        outputs = tuple(str(arguments.choice("output", name, names)) for name in several)
        if not 0 < len(outputs) <= (len(names) if callable(item.kind) else 1 + (kind in RANKING)):
            raise ValueError(f"the loss {item.kind!r} cannot take the outputs {list(outputs)}")
        takes_target, reads = kind not in (OWN, *RANKING), tuple[str, ...]()
        if callable(item.kind):
            takes_target, reads = _arguments(item.kind, len(outputs), inputs)
        elif kind == "next_token":
            reads = (ids := text_inputs.tokens(forward.inputs)), text_inputs.mask_of(ids)
            reads = tuple(name for name in reads if name in inputs)
        elif kind == "in_batch_softmax":
            reads = (item.items,) if item.items else _item_ids(forward, outputs[1:])
        axis = class_axis
        if axis is None and kind == "cross_entropy":
            axis = _class_axis(forward, outputs[0], types[outputs[0]])
        name = taken.claim(outputs[0])
        criteria.append(Criterion(name, kind, item, outputs, axis, takes_target, reads))
    return tuple(criteria)


def _item_ids(forward: Forward, outputs: Sequence[str]) -> tuple[str, ...]:
    """The input from which alone the candidates follow, if it has an integer for each."""
    behind = edges.contents_behind(forward.training.graph.node, outputs)
    read = [(value.name, *storage.declaration(value)) for value in forward.inputs]
    match [own for own in read if own[0] in behind]:
        case [(name, dtype, [_] | [_, 1])] if dtype.kind in "iu":
            return (name,)
    return ()


def _class_axis(forward: Forward, output: str, declared: onnx.TypeProto) -> int | None:
    return -1 if 0 < len(declared.tensor_type.shape.dim) <= 2 else forward.feature_axes[output]


def _kind(loss: Loss, outputs: Mapping[str, onnx.TypeProto]) -> str:
    """A scalar output that has the name of a built-in loss takes its place."""
    if callable(loss.kind):
        return ARRAYS if loss.arrays else FUNCTION
    name = arguments.choice("loss", loss.kind, [*LOSSES, *outputs])
    if name not in LOSSES and loss.output not in (None, name):
        raise ValueError(f"output={loss.output!r} has no use when the loss is the output {name!r}")
    if name in outputs and loss == Loss(name, weight=loss.weight):
        sizes = outputs[name].tensor_type.shape.dim
        return OWN if name not in LOSSES or all(size.dim_value == 1 for size in sizes) else name
    return name if name in LOSSES else OWN


def _arguments(
    function: Callable[..., Any], outputs: int, inputs: Sequence[str]
) -> tuple[bool, tuple[str, ...]]:
    """Whether a function takes a target, and which of the model's `inputs`."""
    if getattr(function, "__module__", "").partition(".")[0] in ("torch", "keras", "tensorflow"):
        raise TypeError(
            f"the loss {function!r} is another framework's; use one of {', '.join(LOSSES)}, or a "
            "function of recorded tensors"
        )
    signature = inspect.signature(function)
    named = list(signature.parameters.values())
    reads = [own.name for own in named if own.kind is own.KEYWORD_ONLY and own.default is own.empty]
    for name in reads:
        arguments.choice("a loss function's keyword, which names an input,", name, inputs)
    for count in (outputs, outputs + 1):
        try:
            signature.bind(*range(count), **dict.fromkeys(reads))
        except TypeError:
            continue
        return count > outputs or any(own.kind is own.VAR_POSITIONAL for own in named), tuple(reads)
    raise TypeError(
        f"a loss function must take {outputs} prediction{'s' * (outputs > 1)} and perhaps a "
        f"target, but takes {signature}"
    )
