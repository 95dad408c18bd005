// Functions that register each group of kernels by name.
#pragma once

#include "core/isa.h"

namespace fastnn::FASTNN_ISA {

// Each of these must also be listed in registry.cpp.
void add_attention_kernels(Registry& registry);
void add_attention_gradient_kernels(Registry& registry);
void add_batch_norm_kernels(Registry& registry);
void add_callback_kernels(Registry& registry);
void add_class_count_kernels(Registry& registry);
void add_color_jitter_kernels(Registry& registry);
void add_cutout_kernels(Registry& registry);
void add_group_norm_kernels(Registry& registry);
void add_mixup_kernels(Registry& registry);
void add_resize_kernels(Registry& registry);
void add_warp_kernels(Registry& registry);
void add_convolution_kernels(Registry& registry);
void add_convolution_weight_kernels(Registry& registry);
void add_ctc_kernels(Registry& registry);
void add_dense_cross_entropy_kernels(Registry& registry);
void add_decoding_kernels(Registry& registry);
void add_dense_kernels(Registry& registry);
void add_dense_weight_kernels(Registry& registry);
void add_elementwise_kernels(Registry& registry);
void add_embedding_kernels(Registry& registry);
void add_index_kernels(Registry& registry);
void add_layer_norm_kernels(Registry& registry);
void add_layout_kernels(Registry& registry);
void add_locally_connected_kernels(Registry& registry);
void add_loss_kernels(Registry& registry);
void add_matmul_kernels(Registry& registry);
void add_perceptron_kernels(Registry& registry);
void add_pooled_gradient_kernels(Registry& registry);
void add_pooling_kernels(Registry& registry);
void add_position_kernels(Registry& registry);
void add_random_kernels(Registry& registry);
void add_recurrent_kernels(Registry& registry);
void add_reduction_kernels(Registry& registry);
void add_row_update_kernels(Registry& registry);
void add_csr_matmul_kernels(Registry& registry);
void add_gather_kernels(Registry& registry);
void add_index_resolution_kernels(Registry& registry);
void add_sampling_kernels(Registry& registry);
void add_top_k_kernels(Registry& registry);
void add_scan_kernels(Registry& registry);
void add_screened_dense_kernels(Registry& registry);
void add_softmax_kernels(Registry& registry);
void add_update_kernels(Registry& registry);
void add_argmax_gradient_kernels(Registry& registry);
void add_winograd_kernels(Registry& registry);

RowReader create_row_reader(const ArrayView& array, Conversion conversion);
Index find_invalid(const float* values, Index count, bool is_probability = false);
Index find_invalid_index(const std::int32_t* values, Index count, Index limit, Index ignored_value);

}  // namespace fastnn::FASTNN_ISA
