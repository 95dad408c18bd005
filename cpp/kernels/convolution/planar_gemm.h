// The GEMM of a convolution with so few output channels that they would leave most lanes idle, such as the
// last layer of an image generator, or the gradient of the input image.
//
// The band is transposed to a plane for each channel, so that a vector holds consecutive pixels. Each lane
// adds its terms in the order of the microkernel, so the results are bit-identical to it.
#pragma once

#include "gemm/microkernel.h"
#include "kernels/convolution/bands.h"
#include "simd/transpose.h"

namespace fastnn::FASTNN_ISA {

class PlanarGemm {
 public:
  PlanarGemm() = default;
  // `patch_offsets` ascend by channel within each tap, and are not empty.
  PlanarGemm(const Bands& bands, const std::vector<Index>& patch_offsets, Index channel_count)
      : channel_count_(channel_count), max_shift_(std::ranges::max(patch_offsets) / channel_count) {
    for (Index pixel = 0; pixel < bands[0].pixel_count; ++pixel) {
      pixel_indices_.push_back(bands.pixel_offsets()[pixel] / channel_count);
    }
    plane_stride_ = round_up_to_odd_cache_lines(round_up(pixel_indices_.back() + 1, tile_size) + max_shift_);
    for (const Index offset : patch_offsets) {
      term_offsets_.push_back(offset % channel_count * plane_stride_ + offset / channel_count);
    }
  }

  // A term takes a load and an FMA for each output channel, and the transposition as much as two more.
  static bool is_profitable(Index input_channel_count, Index output_channel_count) {
    return output_channel_count <= lanes / 4 && input_channel_count >= transpose_tile_size;
  }

  explicit operator bool() const { return channel_count_ > 0; }
  Index scratch_size() const { return checked_multiply(channel_count_ + 1, plane_stride_); }

  // Writes `shape.column_count` sums for each of `shape.row_count` pixels of the fetched band `input`.
  void compute_sums(const float* input, const PanelMatrix& weights, const OutputMatrix& output,
                    const GemmShape& shape, float* scratch) const {
    // This includes the pixels between the rows of the output, whose sums are discarded.
    const Index position_count = pixel_indices_[shape.row_count - 1] + 1;
    const Index input_count = position_count + max_shift_;
    for (Index channel = 0; channel < channel_count_; ++channel) {
      zero_floats(scratch + channel * plane_stride_ + input_count, plane_stride_ - input_count);
    }
    transpose(input, channel_count_, scratch, plane_stride_, input_count, channel_count_);
    float* const sums = scratch + channel_count_ * plane_stride_;
    for (Index column = 0; column < shape.column_count; ++column) {
      for (Index position = 0; position < position_count; position += tile_size) {
        compute_tile(scratch + position, weights.data + column, weights.row_stride, sums + position);
      }
      for (Index pixel = 0; pixel < shape.row_count; ++pixel) {
        output.data[pixel * output.row_stride + column] = sums[pixel_indices_[pixel]];
      }
    }
  }

 private:
  static constexpr int tile_vectors = 8;  // which hide the latency of two FMA units
  static constexpr Index tile_size = tile_vectors * lanes;

  FASTNN_INLINE void compute_tile(const float* planes, const float* weights, Index weight_stride,
                                  float* sums) const {
    Vector tile[tile_vectors];  // NOLINT(*-avoid-c-arrays): std::array drops vector alignment
    std::ranges::fill(tile, Vector(0.0F));
    for (const Index offset : term_offsets_) {
      const Vector weight(*weights);
      weights += weight_stride;
#pragma GCC unroll 8
      for (int index = 0; index < tile_vectors; ++index) {
        tile[index] = xsimd::fma(FullAccess::load(planes + offset + index * lanes), weight, tile[index]);
      }
    }
#pragma GCC unroll 8
    for (int index = 0; index < tile_vectors; ++index) {
      FullAccess::store(sums + index * lanes, tile[index]);
    }
  }

  Index channel_count_ = 0;
  Index max_shift_ = 0;  // of a tap, in pixels
  Index plane_stride_ = 0;
  std::vector<Index> pixel_indices_;  // in a plane, of the patch of each output
  std::vector<Index> term_offsets_;
};

}  // namespace fastnn::FASTNN_ISA
