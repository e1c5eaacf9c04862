"""The `ort-optim` command. `docs/cli.md` is its manual."""

from __future__ import annotations

import argparse
import errno
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from ort_optim import __version__
from ort_optim.cli import export, inspection, train

__all__ = ["main"]

_PROGRAM = "ort-optim"


class _UsageError(Exception):
    """The arguments do not parse."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{message}; see '{self.prog} --help'")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A failure prints one line and no warnings."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # As a pipe or a file on Windows needs.
    try:
        args = _parser().parse_args(argv)
        with warnings.catch_warnings(record=True) as caught:
            status: int = args.run(args)
        sys.stdout.flush()
    except _UsageError as error:
        _report("error", error)
        return 2
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # Those of ONNX and ONNX Runtime have no narrower base.
        if _reader_has_gone(error):
            # It has what it wanted. Python would fail again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 1
        if sys.flags.dev_mode:
            raise
        _report("error", _explain(error))
        return 1
    for warning in caught:
        _report("warning", warning.message)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog=_PROGRAM, description="Train ONNX models.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"{_PROGRAM} {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary, configure in (
        ("train", "train a model on Parquet or CSV files", train.configure),
        ("export", "write an optimizer, a schedule or a training step", export.configure),
        ("inspect", "explain a model, a graph or a checkpoint", inspection.configure),
        ("doctor", "check that this installation steps correctly", _configure_doctor),
    ):
        configure(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser


def _configure_doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda, cuda:N or webgpu")
    parser.set_defaults(run=_doctor)


def _doctor(args: argparse.Namespace) -> int:
    from ort_optim.cli.doctor import run_doctor

    return run_doctor(args.device)


def _reader_has_gone(error: Exception) -> bool:
    """Windows calls that an invalid argument, as it does other things. So try the output again."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        try:
            print(flush=True)
        except OSError:
            return True
    return isinstance(error, BrokenPipeError)


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ValueError | TypeError | OSError | ImportError | RuntimeError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def _report(level: str, message: object) -> None:
    line = " ".join(part.strip() for part in str(message).splitlines())
    print(f"{_PROGRAM}: {level}: {line}", file=sys.stderr)
