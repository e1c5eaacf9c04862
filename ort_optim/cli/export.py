"""The flags of `ort-optim export`."""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from ort_optim.autodiff import LOSSES
from ort_optim.cli.settings import GRADIENT_OPTIONS, STEP_KEYS
from ort_optim.cli.syntax import parse_options
from ort_optim.cli.targets import TARGETS, ExportCommand
from ort_optim.model.adapters import LoRA
from ort_optim.rules import RULES

_EXAMPLES = """\
examples:
  ort-optim export items:1000,64 --rule RowwiseAdagrad,lr=0.1 --sparse items -o step.onnx
  ort-optim export model.onnx --rule Adagrad --group '*.bias' SGD,lr=0.1 -o step.onnx
"""

_SELECTIONS = {
    "trainable": "train these, although they look like constants",
    "train_only": "train none but these",
    "untie": "give each reader of these a copy of its own",
    "dense": "give these tables dense gradients",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (MODEL | NAME:SHAPE[:DTYPE] ...) --rule RULE [options] -o PATH"
    parser.epilog = f"{rules_help()}\n\n{_EXAMPLES}"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.set_defaults(run=_run)

    add = parser.add_argument
    add("sources", nargs="*", metavar="SOURCE", help="an ONNX model, or parameters as NAME:SHAPE")
    add("-o", "--output", required=True, type=Path, metavar="PATH", help="a file, or a folder")
    add("--target", choices=TARGETS, default="optimizer", help="default: %(default)s")
    add_training_flags(parser, for_export=True)


def add_training_flags(parser: argparse.ArgumentParser, for_export: bool) -> None:
    """Those that `export` and `train` share."""

    def group(title: str, targets: str = "") -> Any:
        return parser.add_argument_group(title + f", for {targets}" * bool(for_export and targets))

    add = group("parameters (a PATTERN is a name or a glob)").add_argument
    add("--config", type=Path, metavar="FILE", help="settings as JSON; a flag replaces its key")
    add("--rule", help="NAME[,option=value...], for every parameter outside the groups")
    add("--group", nargs=2, action="append", metavar=("PATTERN", "RULE"), help="first match wins")
    for kind, options in GRADIENT_OPTIONS.items() if for_export else ():
        text = f"give these {kind} gradients; options: {', '.join(options)}"
        add(f"--{kind}", action="append", metavar="PATTERN[,option=value...]", help=text)
    add("--frozen", action="append", metavar="PATTERN", help="leave these untrained")

    add = group("the step").add_argument
    add("--clip-norm", type=float, metavar="LIMIT", help="clip gradients by their global norm")
    add("--clip-value", type=float, metavar="LIMIT", help="clip each element of a gradient")
    if for_export:
        add("--loss-scale", action="store_const", const=True, help="add a loss_scale input")
    add("--nonfinite", metavar="MODE", help="on NaN or inf: raise (the default), skip or allow")

    add = group("the loss", "bundle, on-device and train-step").add_argument
    text = f"{', '.join(LOSSES)}, or a scalar output of the model"
    add("--loss", metavar="LOSS[,option=value...]", help=text)
    add("--prediction", action="append", metavar="NAME", help="each output that the loss takes")
    add("--class-axis", type=int, metavar="AXIS", help="where cross_entropy finds the classes")

    add = group("the model", "bundle and train-step").add_argument
    for name, text in _SELECTIONS.items():
        add(f"--{name.replace('_', '-')}", action="append", metavar="PATTERN", help=text)
    add("--batch-norm", metavar="MODE", help="train or frozen; by default, as each node says")
    add("--negative-ids", metavar="MODE", help="raise (the default) or wrap")
    add("--recompute", action="store_const", const=True, help="save memory, for a third more time")
    add("--precision", metavar="TYPE", help="of the products, such as bfloat16; default: float32")

    add = group("accumulation and adapters", "bundle").add_argument
    add("--accumulate", type=int, metavar="N", help="how many batches make one update")
    text = "train adapters of these, or all-linear"
    add("--lora", metavar="PATTERN[,rank=R][,alpha=A]", help=text)


def rules_help() -> str:
    lines = ["rules, with their options and defaults:"]
    for name, kind in RULES.items():
        defaults = " ".join(f"{f.name}={f.default}".replace(" ", "") for f in fields(kind))
        lines += [f"  {name}", textwrap.indent(textwrap.fill(defaults, 74), " " * 4)]
    return "\n".join(lines)


def command_of(args: argparse.Namespace, target: str, sources: list[str]) -> ExportCommand:
    names = (*_SELECTIONS, "batch_norm", "negative_ids", "recompute", "precision", "accumulate")
    model_options = {name: getattr(args, name) for name in names}
    if args.lora is not None:
        pattern, options = parse_options(args.lora)
        if unknown := options.keys() - {"rank", "alpha"}:
            raise ValueError(f"--lora has no option {unknown.pop()!r}; it has rank and alpha")
        model_options["lora"] = LoRA(
            targets=None if pattern == "all-linear" else [pattern], **options
        )
    return ExportCommand(
        target=target,
        sources=sources,
        output=args.output,
        config=args.config,
        flags=_as_config(args),
        loss=args.loss,
        prediction=args.prediction or [],
        class_axis=args.class_axis,
        model_options={name: value for name, value in model_options.items() if value is not None},
    )


def _run(args: argparse.Namespace) -> int:
    command = command_of(args, args.target, args.sources)
    if args.target not in ("bundle", "train-step"):
        command.refuse(**command.model_options)
    elif args.target != "bundle":
        command.refuse(accumulate=args.accumulate is not None, lora=args.lora)
    for path in TARGETS[args.target](command):
        print(f"wrote {path}")
    return 0


def _as_config(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, as a configuration would state them."""
    config = {key: getattr(args, key, None) for key in ("frozen", *STEP_KEYS)}
    if args.rule is not None:
        config["optimizer"] = _rule_block(args.rule)
    if args.group:
        config["groups"] = _by_pattern("group", ((p, _rule_block(rule)) for p, rule in args.group))
    for kind in GRADIENT_OPTIONS:
        if texts := getattr(args, kind, None):
            config[kind] = _by_pattern(kind, map(parse_options, texts))
    return {key: value for key, value in config.items() if value is not None}


def _rule_block(text: str) -> dict[str, Any]:
    name, options = parse_options(text)
    return {"type": name, "params": options}


def _by_pattern(flag: str, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for pattern, value in pairs:
        if pattern in values:
            raise ValueError(f"--{flag} {pattern!r} is given twice")
        values[pattern] = value
    return values
