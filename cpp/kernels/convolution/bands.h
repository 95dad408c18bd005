// Partitions a convolution's output into cache-sized bands, and provides the input of each band.
//
// A band is a range of complete images, or a range of rows of one image. If any tap is outside the image, the
// band's input is copied with zero padding, so the microkernel reads patches at fixed offsets without bounds
// checks.
#pragma once

#include "kernels/convolution/window.h"
#include "simd/vector.h"

namespace fastnn::FASTNN_ISA {

// Along one axis, output o < output_count reads the inputs from o * stride + first to o * stride + last.
struct ReceptiveField {
  Index output_count;
  Index stride;
  Index first;
  Index last;

  ReceptiveField(Index output_count, Index stride, Index first, Index last)
      : output_count(output_count), stride(stride), first(first), last(last) {}
  ReceptiveField(Index output_count, const WindowAxis& axis)
      : ReceptiveField(output_count, axis.stride, axis.get_tap_offset(0),
                       axis.get_tap_offset(axis.size - 1)) {}

  Index get_input_size(Index output_size) const {
    return checked_multiply(output_size - 1, stride) + last - first + 1;
  }
  bool is_within(Index size) const { return first >= 0 && first + get_input_size(output_count) <= size; }
};

struct Band {
  Index image;
  Index row;
  Index image_count;
  Index row_count;
  Index pixel_count;
};

class Bands {
 public:
  // Creates bands of about `pixel_count` outputs and a multiple of `row_grain` rows. If `allows_overread`, a
  // full vector may be loaded at any offset in a patch.
  Bands(const ImageShape& input_shape, const ReceptiveField& rows, const ReceptiveField& columns,
        Index pixel_count, Index row_grain = 1, bool allows_overread = false);

  // Returns a band size whose input stays in L2 and that amortizes loading the weights.
  static Index choose_pixel_count(const ImageShape& input_shape, const ReceptiveField& rows,
                                  const ReceptiveField& columns);

  Index band_count() const { return images_.chunk_count() * row_chunks_.chunk_count(); }
  Band operator[](Index index) const;

  // Returns the number of floats that the `fetch_*` methods may write, a multiple of the cache line size.
  Index get_scratch_size(bool is_paired = false) const;
  const float* fetch_input(const float* images, const Band& band, float* scratch) const;
  // Like `fetch_input`, in bfloat16: element i is paired with element i + distance, or with zero past the
  // end.
  const float* fetch_pairs(const float* images, const Band& band, Index distance, float* scratch) const;

  // Like `fetch_pairs`: each channel is paired with the next of its group, and a group's last channel with
  // zero.
  const float* fetch_channel_pairs(const float* images, const Band& band, Index group_size,
                                   float* scratch) const;

  // Offsets in the result of `fetch_input`: of each output's patch, and of a tap within a patch.
  const Index* pixel_offsets() const { return pixel_offsets_.data(); }
  Index get_tap_offset(Index row_shift, Index column_shift) const {
    return (row_shift - rows_.first) * row_stride_ + (column_shift - columns_.first) * input_shape_.channels;
  }

  // Returns the offset of each output of the largest band, in order. A smaller band uses a prefix.
  std::vector<Index> compute_pixel_offsets(Index image_stride, Index row_stride, Index column_stride) const;

 private:
  Index count_fetched_floats(const Band& band) const;

  ImageShape input_shape_;
  ReceptiveField rows_;
  ReceptiveField columns_;
  Partition images_;
  Partition row_chunks_;
  bool needs_copy_;
  Index row_stride_;
  Index image_stride_;
  std::vector<Index> pixel_offsets_;
};

}  // namespace fastnn::FASTNN_ISA
