"""Tests that the examples without external data run and print the expected results."""

import re

import numpy as np
import pytest

from gallery import run_example


@pytest.fixture
def example_output(monkeypatch, capsys, tmp_path):
    def run_and_capture(name, *arguments):
        monkeypatch.chdir(tmp_path)
        run_example(name, *arguments)
        return capsys.readouterr().out

    return run_and_capture


def parse_floats(output):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", output)]


def test_digits_exceeds_96_percent_accuracy(example_output):
    assert parse_floats(example_output("digits"))[-1] > 96


def test_single_units_learn_separable_gates_and_first_principal_component(example_output):
    output = example_output("single_units")
    assert output.count("a perceptron learns") == 3
    assert "XOR is [0. 1. 1. 0.]: a perceptron has not converged" in output
    assert "learns XOR: [0 1 1 0]" in output
    assert parse_floats(output)[-1] == pytest.approx(1, abs=0.02)


def test_pinn_is_within_a_thousandth_of_the_exact_solution(example_output):
    assert parse_floats(example_output("pinn"))[-1] < 1e-3


def test_word2vec_finds_neighbors_of_the_same_topic(example_output, tmp_path):
    word_indices = np.random.default_rng(0).integers(12, size=(20, 4, 1000))
    topics = np.array([[f"{topic}{letter}" for letter in "abcdefghijkl"] for topic in "wxyz"])
    (tmp_path / "text.txt").write_text(" ".join(topics[np.arange(4)[:, None], word_indices].ravel()), "utf-8")
    output = example_output("word2vec", "text.txt", "--size", 16, "--queries", "wa", "zc")
    assert [{word[0] for word in line.split()} for line in output.splitlines()] == [{"w"}, {"z"}]


def test_local_minima_remedies_fail_less_often_than_gradient_descent(example_output):
    plain_failures, restart_failures, *other_failures = map(
        int, re.findall(r"failed on (\d+)", example_output("local_minima", "--seeds", 16))
    )
    assert max(restart_failures, *other_failures) < plain_failures


def test_unsupervised_models_fit_digits_and_improve_with_fine_tuning(example_output):
    digit_energy, permuted_energy, pretrained_loss, fine_tuned_loss, greedy_accuracy, fine_tuned_accuracy = (
        parse_floats(example_output("without_labels"))
    )
    assert digit_energy < permuted_energy
    assert fine_tuned_loss < pretrained_loss
    assert fine_tuned_accuracy > max(greedy_accuracy, 93)


def test_dqn_solves_cart_pole(example_output):
    assert parse_floats(example_output("dqn"))[-1] >= 475
