"""`ort-optim train`: from a model and files of data to a trained model."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ort_optim import arguments
from ort_optim.cli import export
from ort_optim.cli.syntax import parse_options
from ort_optim.cli.targets import trainer_for
from ort_optim.model.lists import bag_inputs
from ort_optim.tables.keys import Keys
from ort_optim.tables.quantizing import BITS
from ort_optim.trainer.trainer import Trainer

if TYPE_CHECKING:
    from ort_optim.cli.data_files import DataFiles

_EXAMPLE = """\
example:
  ort-optim train model.onnx ratings.parquet --target rating --loss mse \\
      --rule Adagrad,lr=0.1 --epochs 3 -o trained.onnx
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL FILE... --loss LOSS --rule RULE [options] -o PATH"
    parser.epilog = f"{export.rules_help()}\n\n{_EXAMPLE}"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.set_defaults(run=_run)

    add = parser.add_argument
    add("model", metavar="MODEL", help="an ONNX model")
    add(
        "files", nargs="+", type=Path, metavar="FILE", help="Parquet or CSV, or a folder of Parquet"
    )
    add("-o", "--output", required=True, type=Path, metavar="PATH", help="the trained model")
    add("--outputs", action="append", metavar="NAME", help="an output to keep; by default, all")
    add("--tables", choices=BITS, help="quantize the trained model's tables")

    add = parser.add_argument_group("the data").add_argument
    add("--target", metavar="COLUMN", help="the labels")
    add("--sample-weight", metavar="COLUMN", help="a weight for each row")
    add("--input", action="append", metavar="NAME=COLUMN[,COLUMN...]", help="an input's columns")
    add("--separator", default=",", metavar="CHARACTER", help="of a CSV file, or 'tab'")
    add(
        "--column-type",
        action="append",
        metavar="COLUMN=TYPE",
        help="in a CSV file, as user=string",
    )
    add(
        "--keys",
        action="append",
        metavar="PATTERN[,option=value...]",
        help="give these tables raw ids; options: capacity, min_count",
    )
    add("--pad-side", metavar="SIDE", help="left or right, for lists of unequal length")

    add = parser.add_argument_group("the run").add_argument
    add("--epochs", type=int, default=1, metavar="N", help="default: %(default)s")
    add("--batch-size", type=int, default=256, metavar="N", help="default: %(default)s")
    add(
        "--shuffle",
        type=int,
        default=1 << 20,
        metavar="ROWS",
        help="how many are shuffled at a time, or 0 for the files' order; default: %(default)s",
    )
    add("--validation", action="append", type=Path, metavar="FILE", help="held-out data")
    add("--metric", action="append", metavar="NAME", help="of that, such as auc or recall@10")
    add("--patience", type=int, metavar="EPOCHS", help="stop early, and end on the best epoch")
    add("--monitor", default="val_loss", metavar="NAME", help="what is best; default: %(default)s")
    add("--checkpoint", type=Path, metavar="FILE", help="save after each epoch, and resume from it")
    add("--checkpoint-every", type=int, metavar="BATCHES", help="also save so often")
    add("--seed", type=int, default=0, metavar="N", help="for shuffling, dropout and new rows")
    add("--device", default="cpu", help="cpu (the default), cuda, cuda:N or webgpu")
    add("--threads", type=int, metavar="N", help="by default, one a core")
    add("--table-dir", type=Path, metavar="FOLDER", help="keep the tables in files there")
    export.add_training_flags(parser, for_export=False)


def _run(args: argparse.Namespace) -> int:
    from ort_optim.cli.data_files import DataFiles, Epoch, Reading

    command = export.command_of(args, "train", [args.model])
    if not os.path.isdir(folder := args.output.parent) or args.output.is_dir():
        raise ValueError(f"-o must name a file in a folder that exists; {str(folder)!r} may not")
    written = [args.output, *filter(None, [args.checkpoint])]
    command.protect_inputs(written, [*args.files, *(args.validation or ())])
    if len(set(map(os.path.realpath, written))) < len(written):
        raise ValueError("--checkpoint and -o must be two files")
    options = {
        name: getattr(args, name) for name in ("seed", "device", "threads", "table_dir", "pad_side")
    }
    trainer = trainer_for(command, written, keys=dict(map(_keys, args.keys or ())), **options)
    for name in args.outputs or ():
        arguments.choice("--outputs", name, [value.name for value in command.outline.graph.output])

    size = arguments.integer("--batch-size", args.batch_size, at_least=1)
    separator = "\t" if args.separator in ("tab", r"\t") else args.separator
    if len(separator) != 1:
        raise ValueError(f"--separator must be one character, or 'tab', got {separator!r}")
    types = _assignments("--column-type", args.column_type)
    reading = Reading(*_columns(trainer, args), separator, types, size)
    training = DataFiles(args.files, reading)
    held_out = DataFiles(args.validation, reading) if args.validation else None
    buffer = arguments.integer("--shuffle", args.shuffle)

    def epoch_of(files: DataFiles, number: int | None = None) -> Epoch:
        def items() -> Iterator[tuple[Any, ...]]:
            random = (
                np.random.default_rng([args.seed, number])
                if number is not None and buffer
                else None
            )
            for batch in files.batches(random, buffer):
                yield batch, args.target, args.sample_weight

        return Epoch(len(files), items)

    def show(number: int, measures: dict[str, float]) -> None:
        if not (sys.stdout.isatty() and sys.stderr.isatty()):  # There, the bar has shown them.
            values = "  ".join(f"{name} {value:.4g}" for name, value in measures.items())
            print(f"epoch {number + 1}/{args.epochs}  {values}", flush=True)

    try:
        trainer.fit(
            lambda number: epoch_of(training, number),
            validation=epoch_of(held_out) if held_out else None,
            metrics=args.metric or (),
            callback=show,
            **{
                n: getattr(args, n)
                for n in ("epochs", "patience", "monitor", "checkpoint", "checkpoint_every")
            },
        )
    except (IndexError, TypeError, ValueError) as error:
        message = training.located(str(error))
        raise ValueError(held_out.located(message) if held_out else message) from error
    trainer.export(args.output, outputs=args.outputs, tables=args.tables)
    print(f"wrote {args.output}")
    return 0


def _columns(trainer: Trainer, args: argparse.Namespace) -> tuple[dict[str, list[str]], list[str]]:
    """Those of each entry of a batch, and the entries that may follow from others."""
    plans = trainer._plans
    names = [*(plans.usual.data.declared if plans.usual else plans.inputs)]
    given = _assignments("--input", args.input)
    for name in given:
        arguments.choice("--input", name, names)
    names += filter(None, (args.target, args.sample_weight))
    columns = {name: given[name].split(",") if name in given else [name] for name in names}
    optional = {*bag_inputs(trainer._engine.outside.sites.forward), *plans.defaults}
    return columns, [name for name in optional if name not in given]


def _keys(text: str) -> tuple[str, Keys]:
    pattern, options = parse_options(text)
    if unknown := options.keys() - {"capacity", "min_count"}:
        raise ValueError(f"--keys has no option {unknown.pop()!r}; it has capacity and min_count")
    return pattern, Keys(**options)


def _assignments(flag: str, texts: list[str] | None) -> dict[str, str]:
    for text in (text for text in texts or () if "=" not in text):
        raise ValueError(f"{flag} needs an '=', got {text!r}")
    return dict(text.split("=", 1) for text in texts or ())
