import numpy as np
import pytest
from conftest import why_no_gpu
from reference import Reference

import ort_optim as oo
from ort_optim.cli import doctor, main
from ort_optim.rules import RULES
from ort_optim.runtime import selfcheck
from ort_optim.runtime.placement import data_nodes_on_cpu


def test_the_known_values_are_the_references_and_cover_every_rule():
    assert {type(rule) for rule, _ in doctor.KNOWN} == set(RULES.values())
    for rule, expected in doctor.KNOWN:
        reference = Reference(doctor.START, rule)
        for step in range(1, doctor.STEPS + 1):
            reference.step(step * doctor.GRADIENT)
        np.testing.assert_allclose(reference.weights.ravel(), expected, atol=1e-6)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_sound_installation_passes(device, capsys):
    status = main(["doctor", "--device", device])
    report = capsys.readouterr().out
    assert status == 0, report
    assert "ok    fused EnsembleRowwiseAdagrad (table)" in report
    assert "ExecutionProvider" in report


def test_a_wrong_number_is_a_fault(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "KNOWN", [(oo.SGD(), [1, 2, 3, 4])])
    assert main(["doctor"]) == 1
    assert "FAULT fused SGD: a dense gradient gave" in capsys.readouterr().out


def test_a_missing_gpu_is_a_fault(capsys):
    if not why_no_gpu():
        pytest.skip("CUDA works here")
    assert main(["doctor", "--device", "cuda"]) == 1
    assert why_no_gpu() in capsys.readouterr().err


def test_data_nodes_on_the_cpu_are_seen():
    assert {"TopK", "ScatterND"} <= data_nodes_on_cpu(oo.Adagrad(), "cpu", "portable")
    assert {"CoalesceGradient", "Adagrad"} <= data_nodes_on_cpu(oo.Adagrad(), "cpu", "fused")


def test_the_check_before_fused_cuda_kernels_are_trusted(monkeypatch):
    assert selfcheck.compare_kernels("cpu") is None
    honest = selfcheck._weights_after_two_steps

    def spoiled(device, kernels):
        weights = honest(device, kernels)
        weights["ensemble"][3, 5] += 0.01 * (kernels == "fused")
        return weights

    monkeypatch.setattr(selfcheck, "_weights_after_two_steps", spoiled)
    assert "EnsembleRowwiseAdagrad kernel gave wrong numbers" in selfcheck.compare_kernels("cpu")
