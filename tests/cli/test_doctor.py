import numpy as np
import pytest
from conftest import why_no_gpu
from own_rules import Lion
from reference import Reference

import ort_optim as oo
from ort_optim import kernels
from ort_optim.cli import doctor, main
from ort_optim.cli.placement import data_nodes_on_cpu
from ort_optim.devices.cpu import Cpu
from ort_optim.rules import RULES, trial_rules
from ort_optim.runtime import selfcheck


def test_the_expected_values_are_the_references_and_cover_every_rule():
    rules = trial_rules(doctor.RATE).values()
    assert {type(rule) for rule in rules} == set(RULES.values())
    for rule in rules:
        reference = Reference(doctor.START, rule)
        for step in range(1, doctor.STEPS + 1):
            reference.step(step * doctor.GRADIENT)
        expected = reference.weights.ravel()
        np.testing.assert_allclose(doctor.expected_weights(rule), expected, atol=2e-5)


def test_a_listed_rule_without_a_kernel_is_no_fault(monkeypatch, capsys):
    monkeypatch.setitem(RULES, "Lion", Lion)
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert "ok    portable Lion" in report
    assert "none  fused Lion" in report


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_sound_installation_passes(device, capsys):
    status = main(["doctor", "--device", device])
    report = capsys.readouterr().out
    assert status == 0, report
    assert "ok    fused EnsembleRowwiseAdagrad (table)" in report
    assert "ExecutionProvider" in report


def test_a_wrong_number_is_a_fault(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "expected_weights", lambda rule: [1, 2, 3, 4])
    assert main(["doctor"]) == 1
    assert "FAULT fused SGD: a dense gradient gave" in capsys.readouterr().out


def test_a_missing_gpu_is_a_fault(capsys):
    if not why_no_gpu():
        pytest.skip("CUDA works here")
    assert main(["doctor", "--device", "cuda"]) == 1
    assert why_no_gpu() in capsys.readouterr().err


def test_data_nodes_on_the_cpu_are_seen():
    assert {"TopK", "ScatterND"} <= data_nodes_on_cpu(oo.Adagrad(), "cpu", "portable")
    assert {"Step"} <= data_nodes_on_cpu(oo.Adagrad(), "cpu", "fused")


def test_the_check_before_fused_cuda_kernels_are_trusted(monkeypatch):
    assert selfcheck.compare_kernels(Cpu(), kernels.load("cpu")) is None
    honest = selfcheck._weights_after_two_steps

    def spoiled(device, library):
        weights = honest(device, library)
        weights["EnsembleRowwiseAdagrad (table)"][3, 5] += 0.01 * (library is not None)
        return weights

    monkeypatch.setattr(selfcheck, "_weights_after_two_steps", spoiled)
    assert "EnsembleRowwiseAdagrad (table) kernel gave wrong numbers" in selfcheck.compare_kernels(
        Cpu(), kernels.load("cpu")
    )
