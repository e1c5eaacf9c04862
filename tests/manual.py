"""The snippets of the README and of docs/, and a folder in which to run them."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = {path.stem.lower().replace("-", "_"): path for path in ROOT.glob("docs/*.md")}
PAGES["readme"] = ROOT / "README.md"

# What the manual's programs train examples/ratings.onnx to say.
BATCH, STARS = {"user": [0, 1, 1], "item": [7, 3, 7]}, [4.5, 2, 3]


def snippets(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", PAGES.get(page, page).read_text(), re.S)
    return [textwrap.dedent(text) for text in found]


def like_a_checkout(folder):
    for name in ("examples", "graphs", "hosts", "ort_optim"):
        (folder / name).symlink_to(ROOT / name)
    return folder


class Page(dict):
    """The names that a page's Python has defined so far."""

    def __init__(self, name):
        super().__init__(__name__=__name__)
        self.left = snippets(name, "python")

    def run(self, **given):
        """The next snippet, with what it takes for granted."""
        self.update(given)
        exec(self.left.pop(0), self)
        return self
