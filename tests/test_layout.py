"""Imports point down the layers, and the paths that were released still lead somewhere."""

import ast
import graphlib
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import ort_optim as oo

PACKAGE = Path(__file__).parents[1] / "ort_optim"

# From the top. Single modules that are not named here are helpers, and come below all of these.
LAYERS = """__main__ cli distributed torch __init__ training trainer tables runtime checkpoint
    devices kernels autodiff model graph rules schedules recorder ir""".split()  # noqa: SIM905

RELEASED = {
    "ort_optim": """SGD Adagrad AdamW EnsembleRowwiseAdagrad LRRangeTest LinearLR OneCycle Optimizer
        Param RowwiseAdagrad SparseGrad Trainer WarmupCosineLR WarmupDecayLR WarmupLR build_graph
        library_path schedule_from_config""",
    "ort_optim.autodiff": "LOSSES Forward Gradients Rows conform_target differentiate prepare",
    "ort_optim.autodiff.rules": "RULES STOPS",
    "ort_optim.cli": "main",
    "ort_optim.kernels": "OPERATORS",
    "ort_optim.recorder": "Recorder",
    "ort_optim.rules": """RULES SGD Adagrad AdamW EnsembleRowwiseAdagrad Rate RowwiseAdagrad Rule
        Slot State Step""",
    "ort_optim.runtime.checkpoint": "read_summary",
    "ort_optim.schedules": """LRRangeTest LinearLR OneCycle Schedule WarmupCosineLR WarmupDecayLR
        WarmupLR schedule_from_config""",
    "ort_optim.training": "Optimizer generate_artifacts",
}


def imports():
    """Each module's imports of the package, those inside functions too."""
    files = {
        ".".join(p.relative_to(PACKAGE).with_suffix("").parts): p for p in PACKAGE.rglob("*.py")
    }

    def module(dotted):
        parts = dotted.split(".")[1:]
        options = (
            ".".join([*parts[:n], *end]) for n in (len(parts), -1) for end in ([], ["__init__"])
        )
        return next(name for name in options if name in files)

    def imported(node):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        return [prefix + alias.name for alias in node.names]

    return {
        name: {
            module(dotted)
            for node in ast.walk(ast.parse(path.read_text("utf-8")))
            if isinstance(node, ast.Import | ast.ImportFrom)
            for dotted in imported(node)
            if dotted.startswith("ort_optim.")
        }
        for name, path in files.items()
    }


def depth(module):
    top = module.partition(".")[0]
    return LAYERS.index(top) if top in LAYERS or "." in module else len(LAYERS)


def test_imports_point_down_and_form_no_cycle():
    graph = imports()
    assert "runtime.store" in graph["trainer.trainer"]
    assert [(a, b) for a, used in graph.items() for b in used if depth(b) < depth(a)] == []
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("module", RELEASED)
def test_released_names(module):
    loaded = importlib.import_module(module)
    assert [name for name in RELEASED[module].split() if not hasattr(loaded, name)] == []


def test_released_paths_are_attributes_of_the_package():
    program = "import ort_optim as oo; oo.runtime.checkpoint.read_summary, oo.recorder.Recorder"
    program += ", oo.training.generate_artifacts, oo.autodiff.rules.RULES"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_help_shows_every_option_of_a_trainer():
    options = inspect.signature(oo.Trainer).parameters
    assert set(inspect.signature(oo.Optimizer).parameters) - set(options) == {"params"}
    assert [name for name in options if name not in oo.Trainer.__doc__] == []
