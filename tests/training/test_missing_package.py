"""These run in every environment."""

import subprocess
import sys
from importlib import metadata

import pytest

HAS_TRAINING = any(
    package.name.replace("_", "-").startswith("onnxruntime-training")
    for package in metadata.distributions()
)

USE = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))  # Makes these impossible to import.
import ort_optim.training as training

for use in (lambda: training.Optimizer(None, None), lambda: training.generate_artifacts(None)):
    try:
        use()
    except ImportError as error:
        print(error)
"""


@pytest.mark.parametrize(
    ("absent", "advice"),
    [
        (["onnxruntime", "torch"], "'ort-optim[training]' torch"),
        (["torch"], "pip install torch" if HAS_TRAINING else "'ort-optim[training]' torch"),
    ],
)
def test_the_import_works_and_use_says_what_to_install(absent, advice):
    command = [sys.executable, "-c", USE, *absent]
    messages = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert [advice in message for message in messages.splitlines()] == [True, True]
