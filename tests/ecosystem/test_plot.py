"""The content of plots, and the escaping of user-supplied names in plots and notebook HTML."""

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from fastnn import plot
from processes import evaluate_script
from tiny import create_fitted_model, create_mlp, create_tabular_data, fit_quietly, generate_normal

matplotlib.use("agg")
X, Y = create_tabular_data()
SPECIAL_NAMES = np.array(["$\\nothing$", "<script>", "_hidden"])


@pytest.fixture(autouse=True)
def render_figures():
    yield
    for figure_number in pyplot.get_fignums():
        pyplot.figure(figure_number).canvas.draw()
    pyplot.close("all")


def get_legend_labels(ax):
    return [text.get_text().replace("\\$", "$") for text in ax.get_legend().get_texts()]


def test_learning_curves_and_gradient_norms_show_the_history():
    history = fit_quietly(
        create_mlp(),
        X,
        Y,
        epochs=7,
        validation=0.2,
        metrics=["accuracy"],
        callbacks=[norms := nn.GradientNorms()],
    )
    _, existing_ax = pyplot.subplots()
    assert plot.learning_curves(history, "accuracy", ax=existing_ax) is existing_ax
    assert [list(line.get_ydata()) for line in existing_ax.lines] == [
        history["accuracy"],
        history["val_accuracy"],
    ]
    assert get_legend_labels(plot.learning_curves({SPECIAL_NAMES[0]: [1], SPECIAL_NAMES[2]: [2]})) == [
        SPECIAL_NAMES[0],
        SPECIAL_NAMES[2],
    ]
    for source in (history, norms):
        assert list(plot.gradient_norms(source).lines[-1].get_ydata()) == [
            values[-1] for values in norms.norms.values()
        ]


def test_decision_boundary_regions_match_predicted_classes():
    model = create_fitted_model(X[:, :2], SPECIAL_NAMES[Y], optimizer=nn.Adam(0.1), epochs=20)
    ax = plot.decision_boundary(model, X[:, :2], SPECIAL_NAMES[Y], resolution=20)
    left, right, bottom, top = ax.images[0].get_extent()
    corners = np.asarray(ax.images[0].get_array())[[0, 0, -1], [0, -1, 0]]
    assert_array_equal(
        SPECIAL_NAMES[corners], model.predict_classes([[left, bottom], [right, bottom], [left, top]])
    )
    assert get_legend_labels(ax) == SPECIAL_NAMES.tolist()


def test_hyperplane_is_where_the_decision_function_is_zero():
    (model := nn.Perceptron(seed=0)).fit(X[:, :2], y := X[:, 0] > X[:, 1] + 0.3, verbose=False)
    line = plot.hyperplane(model, X[:, :2], y).lines[0]
    assert_allclose(model.decision_function([line.get_xy1(), line.get_xy2()]), 0, atol=1e-4)


def test_confusion_matrix_has_true_classes_as_rows():
    ax = plot.confusion_matrix([0, 0, 0, 2], [0, 2, 2, 2], classes=SPECIAL_NAMES)
    assert ax.images[0].get_array().tolist() == [[1, 0, 2], [0, 0, 0], [0, 0, 1]]
    assert plot.confusion_matrix(SPECIAL_NAMES[[0, 0]], SPECIAL_NAMES[[0, 1]], normalize=True).images[
        0
    ].get_array()[0].tolist() == [0.5, 0.5]
    with pytest.raises(ValueError, match="same length and type"):
        plot.confusion_matrix([0, 1], SPECIAL_NAMES[:2])


def test_grids_contain_images_filters_and_feature_maps():
    def count_finite_pixels(ax):
        return np.isfinite(np.ma.filled(ax.images[0].get_array(), np.nan)).sum()

    x = np.abs(generate_normal(3, 6, 6, 1))
    grid = np.ma.filled(plot.images(x, SPECIAL_NAMES, columns=1).images[0].get_array(), np.nan)
    assert_allclose(grid[np.isfinite(grid)], x.ravel() / x.max(), atol=1e-6)
    model = nn.Sequential(nn.Conv2D(4, 3), nn.Conv2D(5, 2), nn.Flatten(), nn.Dense(7))
    assert count_finite_pixels(plot.feature_maps(model, x[0], 0)) == 4 * 4 * 4
    assert [count_finite_pixels(plot.filters(model[index])) for index in (0, 1)] == [4 * 9, 5 * 4 * 4]
    assert count_finite_pixels(plot.filters(model[3], shape=(9, 5))) == 7 * 45


@pytest.mark.parametrize(("direction", "axis"), [("right", 0), ("up", 1)])
def test_network_diagram_draws_small_models_as_neurons_and_large_ones_as_blocks(direction, axis):
    ax = plot.network(create_fitted_model(X, Y), direction=direction)
    connections, neurons = ax.collections[:2], ax.collections[2:]
    assert [len(collection.get_segments()) for collection in connections] == [4 * 8, 8 * 3]
    assert [collection.get_offsets()[:, axis].tolist() for collection in neurons] == [
        [0] * 4,
        [1] * 8,
        [2] * 3,
    ]
    assert len({tuple(collection.get_facecolor()[0]) for collection in neurons}) == 3
    model = nn.Sequential(nn.Conv2D(4, 3), nn.Residual(nn.Dense(4)), nn.Flatten(), nn.Dense(2))
    texts = [text.get_text() for text in plot.network(model, (5, 5, 1), direction=direction).texts]
    assert [text.split()[0] for text in texts if text] == ["x", "Conv2D", "Dense", "add", "Dense"]
    assert texts.count("") == 5


def test_notebook_tables_escape_names():
    class ModelWithHtmlNames(nn.Model):
        def __init__(self):
            self.heads = {"<script>": nn.Dense(3)}

        def forward(self, x):
            return {"<script>": self.heads["<script>"](x)}

    model = ModelWithHtmlNames()
    unbuilt_html, history = model._repr_html_(), fit_quietly(model, X, {"<script>": Y}, epochs=40)
    for html in (unbuilt_html, model._repr_html_(), history._repr_html_()):
        assert "&lt;script&gt;" in html
        assert "<script>" not in html
    assert "15 parameters" in model._repr_html_()
    assert f"{history['loss'][-1]:.4g}" in history._repr_html_()


def test_import_error_names_each_missing_optional_package():
    script = """
import sys, fastnn as nn
sys.modules.update(dict.fromkeys(["matplotlib", "sklearn", "onnx", "PIL", "soundfile", "huggingface_hub"]))
packages = []
for expression in ("plot", "sklearn", "export_onnx(None, '')", "datasets.load_image('a', size=1)",
            "datasets.log_mel('a')", "models.resnet18('a/b')"):
    try:
        eval("nn." + expression)
    except ImportError as error:
        packages.append(str(error).partition("pip install ")[2])
print(packages)
"""
    assert evaluate_script(script) == [
        "matplotlib",
        "scikit-learn",
        "onnx",
        "pillow",
        "soundfile",
        "huggingface_hub",
    ]


def test_network_diagram_draws_a_transformer():
    model = nn.Sequential(nn.Embedding(9, 4), nn.PositionalEmbedding(8), nn.TransformerBlock(2, 8))
    labels = [text.get_text().split()[0] for text in plot.network(model, (5,)).texts if text.get_text()]
    assert (
        " ".join(labels[:9]) == "x Embedding PositionalEmbedding LayerNorm Dense Dense Dense attention Dense"
    )
