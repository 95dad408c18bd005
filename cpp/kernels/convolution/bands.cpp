// Band partitioning and zero-padded input copies. See bands.h for the layout.
#include "kernels/convolution/bands.h"

#include <bit>

#include "base/buffer.h"
#include "gemm/bfloat16_pairs.h"

namespace fastnn::FASTNN_ISA {
namespace {

// An even number of chunks balances better across threads.
Partition create_even_partition(Index count, Index max_chunk_size, Index grain = 1) {
  const Index chunk_count = Partition::create_with_max_chunk_size(count, max_chunk_size, grain).chunk_count();
  return {count, chunk_count > 1 ? round_up(chunk_count, 2) : 1, grain};
}

}  // namespace

Bands::Bands(const ImageShape& input_shape, const ReceptiveField& rows, const ReceptiveField& columns,
             Index pixel_count, Index row_grain, bool allows_overread)
    : input_shape_(input_shape),
      rows_(rows),
      columns_(columns),
      images_(create_even_partition(input_shape.batch_size,
                                    pixel_count / (rows.output_count * columns.output_count))),
      row_chunks_(create_even_partition(rows.output_count, pixel_count / columns.output_count, row_grain)),
      needs_copy_(allows_overread || !rows.is_within(input_shape.height) ||
                  !columns.is_within(input_shape.width)),
      row_stride_(
          checked_multiply(needs_copy_ ? columns.get_input_size(columns.output_count) : input_shape.width,
                           input_shape.channels)),
      image_stride_(checked_multiply(
          needs_copy_ ? rows.get_input_size(row_chunks_.max_chunk_size()) : input_shape.height, row_stride_)),
      // An axis with one output may have any stride, so multiplying by it could overflow.
      pixel_offsets_(
          compute_pixel_offsets(image_stride_, rows.output_count > 1 ? rows.stride * row_stride_ : 0,
                                columns.output_count > 1 ? columns.stride * input_shape.channels : 0)) {}

Index Bands::choose_pixel_count(const ImageShape& input_shape, const ReceptiveField& rows,
                                const ReceptiveField& columns) {
  constexpr Index target_input_size = 16384;
  return std::clamp<Index>(target_input_size / input_shape.channels / rows.stride / columns.stride, 192, 512);
}

Band Bands::operator[](Index index) const {
  const Range images = images_[index / row_chunks_.chunk_count()];
  const Range rows = row_chunks_[index % row_chunks_.chunk_count()];
  return {images.begin, rows.begin, images.size(), rows.size(),
          images.size() * rows.size() * columns_.output_count};
}

Index Bands::get_scratch_size(bool is_paired) const {
  const Index span = checked_multiply(images_.max_chunk_size() - 1, image_stride_) +
                     checked_multiply(rows_.get_input_size(row_chunks_.max_chunk_size()), row_stride_);
  return needs_copy_ || is_paired ? round_up(span + lanes, cache_line_floats) : 0;
}

Index Bands::count_fetched_floats(const Band& band) const {
  return (band.image_count - 1) * image_stride_ + (rows_.get_input_size(band.row_count) - 1) * row_stride_ +
         columns_.get_input_size(columns_.output_count) * input_shape_.channels;
}

const float* Bands::fetch_pairs(const float* images, const Band& band, Index distance, float* scratch) const {
  const float* values = fetch_input(images, band, scratch);
  const Index count = count_fetched_floats(band);
  const Index pair_count = std::max<Index>(count - distance, 0);
  interleave_pairs(values, values + count - pair_count, pair_count, scratch);
  interleave_pairs(values + pair_count, nullptr, count - pair_count, scratch + pair_count);
  return scratch;
}

const float* Bands::fetch_channel_pairs(const float* images, const Band& band, Index group_size,
                                        float* scratch) const {
  fetch_pairs(images, band, 1, scratch);
  // In a group of odd size, the last pair includes the next group or pixel. Its weight is zero, but 0 * NaN
  // is NaN.
  constexpr std::uint32_t low_half_mask = 0xffff;
  const Index end = group_size % 2 == 1 ? count_fetched_floats(band) : 0;
  for (Index index = group_size - 1; index < end; index += group_size) {
    scratch[index] = std::bit_cast<float>(std::bit_cast<std::uint32_t>(scratch[index]) & low_half_mask);
  }
  return scratch;
}

const float* Bands::fetch_input(const float* images, const Band& band, float* scratch) const {
  const Index top = band.row * rows_.stride + rows_.first;
  if (!needs_copy_) {
    return images + input_shape_.get_offset(band.image, top, columns_.first);
  }
  const Index left = std::clamp<Index>(-columns_.first * input_shape_.channels, 0, row_stride_);
  const Index right =
      std::clamp((input_shape_.width - columns_.first) * input_shape_.channels, left, row_stride_);
  const Index height = rows_.get_input_size(band.row_count);
  for (Index image = 0; image < band.image_count; ++image) {
    for (Index row = 0; row < height; ++row) {
      float* destination = scratch + image * image_stride_ + row * row_stride_;
      if (top + row < 0 || top + row >= input_shape_.height || left == right) {
        zero_floats(destination, row_stride_);
        continue;
      }
      const Index source_offset =
          input_shape_.get_offset(band.image + image, top + row, columns_.first) + left;
      zero_floats(destination, left);
      copy_floats(images + source_offset, destination + left, right - left);
      zero_floats(destination + right, row_stride_ - right);
    }
  }
  return scratch;
}

std::vector<Index> Bands::compute_pixel_offsets(Index image_stride, Index row_stride,
                                                Index column_stride) const {
  std::vector<Index> offsets;
  offsets.reserve((*this)[0].pixel_count);
  for (Index image = 0; image < images_.max_chunk_size(); ++image) {
    for (Index row = 0; row < row_chunks_.max_chunk_size(); ++row) {
      for (Index column = 0; column < columns_.output_count; ++column) {
        offsets.push_back(image * image_stride + row * row_stride + column * column_stride);
      }
    }
  }
  return offsets;
}

}  // namespace fastnn::FASTNN_ISA
