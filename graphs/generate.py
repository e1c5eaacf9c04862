"""Write the ready graphs in this folder, and remove those that are no longer made.

Run `python graphs/generate.py` after any change to a rule or to the graph builder.
"""

from __future__ import annotations

import hashlib
import re
from pathlib import Path
from typing import Any

import onnx

import ort_optim as oo
from ort_optim import rules
from ort_optim.graph.params import GradientKind
from ort_optim.rules import Rule

# A rule that is not listed here gets one set of graphs, with its default options.
VARIANTS: dict[type[Rule], dict[str, dict[str, Any]]] = {
    oo.EnsembleRowwiseAdagrad: {
        f"ensemble_{mode}": {"mode": mode} for mode in ("counter", "iteration", "table")
    },
    oo.SGD: {"sgd": {}, "sgd_momentum": {"momentum": 0.9}},
}
RULES = {
    stem: kind(**options)
    for name, kind in rules.RULES.items()
    for stem, options in VARIANTS.get(
        kind, {re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower(): {}}
    ).items()
}
KINDS: tuple[GradientKind, ...] = ("dense", "sparse", "pooled")


def models() -> dict[str, onnx.ModelProto]:
    """Every ready graph, by the stem of its files."""
    return {
        f"{name}.{kind}": oo.build_graph({"weights": oo.Param(("rows", "dim"), kind)}, rule)
        for name, rule in RULES.items()
        for kind in KINDS
    }


def heading(binary: bytes, text: str) -> str:
    """A comment that ties a text to its binary, whichever version of `onnx` printed it."""
    digest = hashlib.sha256(binary + text.encode()).hexdigest()[:16]
    return f"# Written by graphs/generate.py; do not edit. Digest: {digest}\n"


def main(folder: Path = Path(__file__).parent) -> None:
    current = models()
    for path in (*folder.glob("*.onnx"), *folder.glob("*.onnxtxt")):
        if path.stem not in current:
            path.unlink()
    for stem, model in current.items():
        binary, text = model.SerializeToString(), onnx.printer.to_text(model) + "\n"
        (folder / f"{stem}.onnx").write_bytes(binary)
        (folder / f"{stem}.onnxtxt").write_text(heading(binary, text) + text, encoding="utf-8")


if __name__ == "__main__":
    main()
