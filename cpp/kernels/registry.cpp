#include "kernels/registry.h"

#include "gemm/pack.h"
#include "simd/bfloat16.h"

namespace fastnn::FASTNN_ISA {

// tests/test_kernel_registry.py fails if a source defines a registration function that is missing here.
constexpr std::array registration_functions{
    add_batch_norm_kernels,
    add_callback_kernels,
    add_class_count_kernels,
    add_color_jitter_kernels,
    add_cutout_kernels,
    add_group_norm_kernels,
    add_mixup_kernels,
    add_resize_kernels,
    add_warp_kernels,
    add_convolution_kernels,
    add_convolution_weight_kernels,
    add_ctc_kernels,
    add_dense_kernels,
    add_dense_weight_kernels,
    add_elementwise_kernels,
    add_embedding_kernels,
    add_layer_norm_kernels,
    add_layout_kernels,
    add_locally_connected_kernels,
    add_loss_kernels,
    add_matmul_kernels,
    add_perceptron_kernels,
    add_pooled_gradient_kernels,
    add_pooling_kernels,
    add_random_kernels,
    add_recurrent_kernels,
    add_reduction_kernels,
    add_csr_matmul_kernels,
    add_gather_kernels,
    add_index_resolution_kernels,
    add_sampling_kernels,
    add_top_k_kernels,
    add_scan_kernels,
    add_softmax_kernels,
    add_update_kernels,
    add_row_update_kernels,
    add_argmax_gradient_kernels,
    add_winograd_kernels,
    add_index_kernels,
    add_position_kernels,
    add_dense_cross_entropy_kernels,
    add_screened_dense_kernels,
    add_attention_kernels,
    add_attention_gradient_kernels,
    add_decoding_kernels,
};

// Called only once the CPU is known to have this instruction set. For the same reason, no object
// compiled per instruction set may have a static initializer.
Isa create_isa() {  // NOLINT(misc-use-internal-linkage): runtime/dispatch.cpp declares it
  Isa isa{.name = FASTNN_ISA_NAME,
          .lanes = lanes,
          .has_bfloat16 = has_bfloat16(),
          .kernels = {},
          .count_packed_columns = [](Index column_count) { return PackedLayout{1, column_count}.size(); },
          .create_row_reader = create_row_reader,
          .find_invalid = find_invalid,
          .find_invalid_index = find_invalid_index};
  for (const auto add_kernels : registration_functions) {
    add_kernels(isa.kernels);
  }
  return isa;
}

}  // namespace fastnn::FASTNN_ISA
