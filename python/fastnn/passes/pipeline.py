"""The passes that compile a graph, in order."""

from ..graph.rewrite import Pass, create_pass
from . import (
    algorithms,
    argmax_gradients,
    convolution_fusion,
    dense_stages,
    folding,
    fusion,
    lookup_products,
    norm_fusion,
    output_layer,
    precision,
    row_gradients,
    screening,
    slice_gradients,
)
from .canonicalize import canonicalize_graph
from .lowering import lower_graph

PIPELINE = (
    Pass("canonicalize", canonicalize_graph, is_optimization=False),
    create_pass("reorder", fusion.merge_rescaled_loss, fusion.mask_before_unpooling, folding.fold_batch_norm),
    create_pass("slice gradients", slice_gradients.join_slice_gradients),
    Pass("precision", precision.select_precisions),
    create_pass("cross-entropy", output_layer.fuse_cross_entropy),
    create_pass("lookup products", lookup_products.fuse_lookup_sum, lookup_products.fuse_upstream_scales),
    create_pass("row gradients", row_gradients.use_row_gradient_norm),
    create_pass("vocabulary", output_layer.fuse_tied_gradient, screening.screen_dense_outputs),
    create_pass(
        "argmax gradients", argmax_gradients.use_pooled_gradient, argmax_gradients.use_sequence_max_gradient
    ),
    create_pass("epilogues", fusion.fuse_addition, fusion.fuse_relu, fusion.fuse_relu_gradient),
    create_pass("curvature sums", fusion.fuse_curvature_addition),
    create_pass("algorithms", algorithms.select_winograd, algorithms.enable_zero_skipping),
    create_pass(
        "in-cache operands and results",
        convolution_fusion.fuse_max_pool,
        convolution_fusion.fuse_batch_statistics,
        fusion.fuse_input_views,
    ),
    create_pass("activations", dense_stages.fuse_activation),
    create_pass("products", dense_stages.fuse_product),
    create_pass(
        "residual connections",
        dense_stages.fuse_residual_dropout,
        norm_fusion.fuse_gradient_addition,
        norm_fusion.fuse_gradient_dropout,
    ),
    create_pass("pixels per vector", algorithms.widen_filters),
    create_pass("optimizer updates", fusion.fuse_optimizer_update),
    Pass("lower", lower_graph, is_optimization=False),
)
