"""A pytest plugin that fails a test file if it passes in full without compiling an op declared for it."""

from collections import defaultdict
from pathlib import Path

import pytest

from fastnn.graph import eager
from fastnn.graph.rewrite import Pass

# The ops that need more than a line of `CASES` in ops/test_registry.py, by the file that tests their values.
TEST_FILES = {
    "graph/test_updates.py": "assign copy",
    "graph/test_block_fusion.py": """dense_activation dense_product dense_dropout layer_norm_gradient_dropout
        rms_norm_gradient_dropout""",
    "classic/test_single_units.py": "perceptron",
    "layers/test_batch_norm.py": "track_moments",
    "layers/test_decoding.py": "cache_append cached_attention",
    "training/test_fit_options.py": "l2_norm",
    "training/test_large_embeddings.py": "apply_row_gradient apply_nonzero_rows row_gradient_norm",
    "training/test_metrics.py": "accuracy class_counts indicator_counts",
    "training/test_array_types.py": "densify",
    "training/test_data_sources.py": "embedding_sums",
    "layers/test_sequences.py": "argmax_input_gradient argmax_weight_gradient",
    "ops/test_attention.py": "attention attention_gradient dropout_attention dropout_attention_gradient",
    "ops/test_augmentation_kernels.py": """random_affine random_resized_crop color_jitter cutout mixup
        mixup_weight""",
    "ops/test_convolution.py": """convolution convolution_weight_gradient pack_filters winograd
        winograd_filters winograd_weight_gradient pooled_input_gradient pooled_weight_gradient
        pooled_select_weight_gradient""",
    "ops/test_custom.py": "custom custom_gradient",
    "ops/test_dense.py": "pack_matrix",
    "ops/test_elementwise.py": "stop_gradient",
    "ops/test_higher_order.py": "triple_product",
    "ops/test_embedding.py": "embedding embedding_gradient embedding_dots",
    "ops/test_gather.py": "arange resolve_indices gather scatter_add segment_max",
    "ops/test_group_norm.py": "group_norm group_norm_gradient",
    "ops/test_image_layers.py": """locally_connected locally_connected_input_gradient
        locally_connected_weight_gradient""",
    "ops/test_indices.py": "cast_to_int32 cast_to_float32 drop_ignored slice_indices",
    "ops/test_layout.py": "upsample",
    "ops/test_losses.py": """cross_entropy binary_cross_entropy squared_error absolute_error huber ctc
        weighted_mean binary_accuracy""",
    "ops/test_normalization.py": """moments normalize normalize_input_gradient normalize_weight_gradient
        layer_norm layer_norm_gradient rms_norm rms_norm_gradient""",
    "ops/test_output_layer.py": "dense_cross_entropy",
    "ops/test_screening.py": "quantize_matrix screened_dense",
    "ops/test_pooling.py": "max_pool max_pool_gradient average_pool average_pool_gradient",
    "ops/test_positions.py": "positions sinusoids rotary",
    "ops/test_random.py": "dropout noise bernoulli random_crop random_flip",
    "ops/test_recurrent.py": "lstm lstm_gradient gru gru_gradient rnn rnn_gradient pack_gates",
    "ops/test_sampling.py": "uniform categorical",
    "ops/test_selection.py": "top_k logsumexp",
    "ops/test_sparse_matmul.py": "csr_matmul",
    "ops/test_resizing.py": "resize",
    "ops/test_update.py": "apply_gradient",
}

_compiled_ops = set()  # the names of the ops compiled since the current file started
_started_files = set()
_pending_tests = defaultdict(set)  # by file, the IDs of the tests that have not passed or been skipped


def record_ops(graph, target):
    _compiled_ops.update(node.op.name for node in graph.nodes)


# Must be the last pass, so that it records only the ops whose kernels are called.
RECORDING_PASS = Pass("record ops", record_ops, is_optimization=False)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector):
    """Record every test of a file, before `-k`, `--last-failed` or a node ID deselects any."""
    items = yield
    for item in items if isinstance(items, list) else [items]:
        if isinstance(item, pytest.Item):
            _pending_tests[collector.path].add(item.nodeid)
    return items


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped or (report.when == "call" and report.passed):
        _pending_tests[item.path].discard(item.nodeid)
    return report


@pytest.fixture(scope="module", autouse=True)
def op_coverage_guard(request):
    declarations = {Path(__file__).parent / path: names for path, names in TEST_FILES.items()}
    declared_ops = set(declarations.get(request.path, "").split())
    is_first_run = request.path not in _started_files  # a list of node IDs can split a file into several runs
    _started_files.add(request.path)
    _compiled_ops.clear()
    eager._eager_cache.clear()  # a cache hit on a graph from another file would bypass the pipeline
    yield
    missing_ops = declared_ops - _compiled_ops
    if missing_ops and is_first_run and not _pending_tests[request.path]:
        pytest.fail(
            f"{request.node.nodeid} never compiled the ops {sorted(missing_ops)}, which TEST_FILES in "
            "tests/op_coverage.py declares for it. Add a test of their values, or correct the declaration.",
            pytrace=False,
        )
