"""Integer labels that are not class indices become the model's classes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastnn as nn
from tiny import (
    assert_same_weights,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
    generate_normal,
)

X, Y = create_tabular_data(90)


@pytest.mark.parametrize("classes", [[1, 2, 3], [-1, 0, 1], [0, 5, 2**40], [1.0, 2.0, 4.0]], ids=str)
def test_labels_are_encoded_as_sorted_indices(classes, tmp_path):
    labels, options = np.array(classes)[Y], {"validation": 0.2, "metrics": ["f1"]}
    model = create_fitted_model(X, labels, class_weight={classes[1]: 3}, **options)
    expected = create_fitted_model(X, Y, class_weight={1: 3}, **options)
    assert_same_weights(model, expected)
    model.save(tmp_path / "model")
    model = nn.load(tmp_path / "model")
    assert model.classes.tolist() == classes
    assert_array_equal(model.predict_classes(X), np.array(classes)[expected.predict_classes(X)])
    assert model.evaluate(X, labels) == expected.evaluate(X, Y)
    assert model.evaluate(X, np.eye(3)[Y]) == expected.evaluate(X, np.eye(3)[Y])


@pytest.mark.parametrize("classes", [[-1, 1], [1, 2]], ids=str)
def test_two_labels_work_with_one_logit_and_perceptron(classes):
    indices = (X[:, 0] > 0).astype(int)
    options = {"verbose": False, "epochs": 3}
    for create_model, loss_options in (
        (lambda: create_mlp(outputs=1), {"loss": "binary_cross_entropy"}),
        (lambda: nn.Perceptron(seed=0), {}),
    ):
        model, expected = create_model(), create_model()
        model.fit(X, np.array(classes)[indices], **options, **loss_options)
        expected.fit(X, indices, **options, **loss_options)
        assert_array_equal(model.predict_classes(X), np.array(classes)[expected.predict_classes(X)])


def test_classes_are_collected_from_entire_sorted_data_set():
    order = np.argsort(Y)
    x, y = X[order].repeat(4, axis=0), Y[order].repeat(4)
    assert_same_weights(
        create_fitted_model(list(zip(x, y + 1, strict=True)), None), create_fitted_model(x, y)
    )


def test_iterable_classes_come_from_first_batch():
    batches = [(X[start : start + 30], Y[start : start + 30] + 1) for start in (0, 30, 60)]
    model = create_fitted_model(lambda: iter(batches), None, epochs=2)
    assert_same_weights(model, create_fitted_model(X, Y, batch_size=30, shuffle=False, epochs=2))


def test_ignored_label_is_not_a_class():
    x, labels = generate_normal(4, 9, 2), np.resize([0, 1, 2, 255], (4, 9))
    loss = nn.CrossEntropy(ignore_label=255)
    model = create_fitted_model(x, np.where(labels == 255, 255, labels + 1), loss=loss)
    assert_same_weights(model, create_fitted_model(x, labels, loss=loss))


def test_valid_class_indices_are_not_remapped():
    assert create_fitted_model(X, Y + 1, create_mlp(outputs=4)).classes is None


def test_trained_model_rejects_new_labels_until_head_is_replaced():
    model = create_fitted_model(X, Y, nn.Classifier(nn.Dense(4), nn.Dense(3), seed=0))
    with pytest.raises(ValueError, match=r"set model\.classes"):
        fit_quietly(model, X, Y + 1)
    model.head = nn.Dense(3)
    assert create_fitted_model(X, Y + 1, model).classes.tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match=r"not among the classes \[1, 2, 3\]"):
        model.evaluate(X, Y)
