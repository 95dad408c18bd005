// C (rows, columns) = A (rows, depth) B (depth, columns), skipping the zeros of A. See sparse_gemm.h.
#include "kernels/linear/sparse_gemm.h"

#include <bit>

#include "simd/math.h"
#include "simd/transpose.h"

namespace fastnn::FASTNN_ISA {
namespace {

// Eight accumulators hide the latency of two FMA units. A panel of B then takes 24 KB of L1.
constexpr int sparse_vectors = 8;
constexpr Index sparse_width = sparse_vectors * lanes;
constexpr Index sparse_depth = 6144 / sparse_width;
constexpr PackedLayout sparse_packing{sparse_depth, sparse_width};
// The sums of a row group stay in L2, and the group is large enough to amortize packing a panel.
constexpr Index group_rows = 256;
constexpr Index consumer_strip_rows = 16;

// Measured: the sparse GEMM has about 70% of the dense GEMM's throughput.
constexpr double max_density = 0.62;
constexpr Index min_sparse_rows = 16;
// Measured: with fewer rows, the dense GEMM streams packed weights faster.
constexpr Index min_sparse_rows_if_packed = 64;

// The first row of each of the panels that make up `sparse_width` columns.
using WidePanel = std::array<const float*, sparse_width / panel_width>;

// Repeats the last panel of `b` if `column_count` is less than `sparse_width`.
WidePanel create_wide_panel(const PanelMatrix& b, Index column_count) {
  WidePanel panels;
  for (Index panel = 0; panel < std::ssize(panels); ++panel) {
    panels[panel] = b.data + std::min(panel, (column_count - 1) / panel_width) * b.panel_stride;
  }
  return panels;
}

// Appends the nonzero values and their indices, and returns the new count. May write one vector past the end.
FASTNN_INLINE std::int32_t append_nonzero(const float* source, Index size, float* values,
                                          std::uint8_t* depths, std::int32_t count) {
#ifdef __AVX512F__
  for_each_vector(size, [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
    const Vector value = access.load(source + index);
    const Bits bits = xsimd::bitwise_cast<std::uint32_t>(value);
    const __mmask16 nonzero_mask = _mm512_test_epi32_mask(bits, Bits(0x7fffffff));
    const Bits positions = get_lane_indices<std::uint32_t>() + Bits(static_cast<std::uint32_t>(index));
    FullAccess::store(values + count, _mm512_maskz_compress_ps(nonzero_mask, value));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(depths + count),
                     _mm512_cvtepi32_epi8(_mm512_maskz_compress_epi32(nonzero_mask, positions)));
    count += std::popcount(nonzero_mask);
  });
#else
#pragma GCC unroll 4
  for (Index k = 0; k < size; ++k) {
    values[count] = source[k];
    depths[count] = static_cast<std::uint8_t>(k);
    count += is_nonzero(source[k]);
  }
#endif
  return count;
}

// sums = (accumulate ? sums : 0) + the sum over entries of value * the panel's row at the entry's depth
FASTNN_INLINE void accumulate_sparse_row(const float* values, const std::uint8_t* depths, Range entries,
                                         const WidePanel& panels, float* sums, bool accumulate) {
  Vector accumulators[sparse_vectors];  // NOLINT(*-avoid-c-arrays): std::array drops vector alignment
#pragma GCC unroll 8
  for (int v = 0; v < sparse_vectors; ++v) {
    accumulators[v] = accumulate ? FullAccess::load(sums + v * lanes) : Vector(0.0F);
  }
#pragma GCC unroll 2
  for (Index entry = entries.begin; entry < entries.end; ++entry) {
    const Vector value(values[entry]);
    const Index row = depths[entry] * panel_width;
#pragma GCC unroll 8
    for (int v = 0; v < sparse_vectors; ++v) {
      accumulators[v] =
          xsimd::fma(value, FullAccess::load(panels[v / panel_vectors] + row + v % panel_vectors * lanes),
                     accumulators[v]);
    }
  }
#pragma GCC unroll 8
  for (int v = 0; v < sparse_vectors; ++v) {
    FullAccess::store(sums + v * lanes, accumulators[v]);
  }
}

void add_block_prefetch_region(const PanelMatrix& b, Range depths, Range columns, Prefetcher& prefetcher) {
  prefetcher.add_region(b.slice_from(depths.begin, columns.begin).data, depths.size() * panel_width,
                        ceil_div(columns.size(), panel_width), b.panel_stride);
}

void add_block_prefetch_region(const UnpackedMatrix& b, Range depths, Range columns, Prefetcher& prefetcher) {
  const float* first = b.slice_from(depths.begin, columns.begin).data;
  if (b.column_stride == 1) {
    prefetcher.add_region(first, columns.size(), depths.size(), b.row_stride);
  } else {
    prefetcher.add_region(first, depths.size(), columns.size(), b.column_stride);
  }
}

}  // namespace

// The nonzero values of one row group within one depth block, in CSR format.
struct SparseGemm::CompressedBlock {
  std::int32_t* starts;
  float* values;
  std::uint8_t* depths;
};

SparseGemm::SparseGemm(Call& call, const GemmShape& shape, int thread_count)
    : gemm_shape_(shape),
      thread_count_(thread_count),
      is_enabled_(call.get_flag("sparse") && call.get_precision() == Precision::float32 &&
                  shape.column_count >= panel_width),
      supports_multiple_rows_(is_enabled_ &&
                              shape.row_count >=
                                  (call.has_input("packed") ? min_sparse_rows_if_packed : min_sparse_rows) &&
                              shape.depth >= 2 * min_sparse_rows),
      row_groups_(shape.row_count,
                  std::max(ceil_div(shape.row_count, group_rows),
                           ceil_div(thread_count, ceil_div(shape.column_count, sparse_width))),
                  min_sparse_rows),
      depth_blocks_(Partition::create_with_max_chunk_size(shape.depth, sparse_depth, 8)) {
  if (supports_multiple_rows_) {
    const Index entry_count = row_groups_.max_chunk_size() * depth_blocks_.max_chunk_size() + lanes;
    compressed_block_size_ = round_up(
        row_groups_.max_chunk_size() + 1 + entry_count + ceil_div(entry_count, 4), cache_line_floats);
    offset_ = call.reserve_shared(
        checked_multiply(row_groups_.chunk_count() * depth_blocks_.chunk_count(), compressed_block_size_));
    call.reserve_scratch(sparse_packing.size() + group_rows * sparse_width);
  }
}

SparseGemm::CompressedBlock SparseGemm::get_compressed_block(const Context& context, Index group,
                                                             Index block) const {
  float* const first =
      context.shared + offset_ + (group * depth_blocks_.chunk_count() + block) * compressed_block_size_;
  float* const values = first + row_groups_.max_chunk_size() + 1;
  return {reinterpret_cast<std::int32_t*>(first), values,
          reinterpret_cast<std::uint8_t*>(
              values + row_groups_.max_chunk_size() * depth_blocks_.max_chunk_size() + lanes)};
}

// Estimates the density of `a` from a sample. A wrong estimate affects speed but not the result.
bool SparseGemm::is_profitable(const float* a) const {
  constexpr Index sample_count = 32;  // cache lines
  const Index line_count = gemm_shape_.row_count * gemm_shape_.depth / cache_line_floats;
  Index nonzero_count = 0;
  for (Index sample = 0; sample < sample_count; ++sample) {
    const float* line =
        a + (sample * line_count / sample_count + sample * 5) % line_count * cache_line_floats;
    nonzero_count += std::count_if(line, line + cache_line_floats, [](float value) { return value != 0; });
  }
  const Index work = nonzero_count * round_up(gemm_shape_.column_count, sparse_width);
  return static_cast<double>(work) <
         max_density * static_cast<double>(sample_count * cache_line_floats * gemm_shape_.column_count);
}

bool SparseGemm::run(Context& context, const StridedMatrix& a, const RightOperand& b,
                     const StripConsumer& consumer) const {
  if (is_enabled_ && gemm_shape_.row_count == 1 && std::holds_alternative<PanelMatrix>(b)) {
    run_one_row(context, a.data, std::get<PanelMatrix>(b), consumer);
    return true;
  }
  if (!supports_multiple_rows_ || !is_profitable(a.data)) {
    return false;
  }
  context.team.parallel_for(row_groups_.chunk_count() * depth_blocks_.chunk_count(), thread_count_,
                            [&](Index task, float* scratch) {
                              const Index group = task % row_groups_.chunk_count();
                              const Index block = task / row_groups_.chunk_count();
                              compress_block(a, row_groups_[group], depth_blocks_[block],
                                             get_compressed_block(context, group, block), scratch);
                            });
  const Index panel_count = ceil_div(gemm_shape_.column_count, sparse_width);
  context.team.parallel_for(
      row_groups_.chunk_count() * panel_count, thread_count_, [&](Index task, float* scratch) {
        const Index column = task % panel_count * sparse_width;
        run_panel(context, task / panel_count,
                  {column, std::min(column + sparse_width, gemm_shape_.column_count)}, b, consumer, scratch);
      });
  return true;
}

// A single row is bound by loading the weights, so skipping any row of `b` is profitable.
void SparseGemm::run_one_row(Context& context, const float* a, const PanelMatrix& b,
                             const StripConsumer& consumer) const {
  constexpr Index max_depth = 256;  // depth indices are stored in one byte
  context.team.parallel_for(
      ceil_div(gemm_shape_.column_count, sparse_width), thread_count_, [&](Index panel, float*) {
        const Range columns{panel * sparse_width,
                            std::min((panel + 1) * sparse_width, gemm_shape_.column_count)};
        std::array<float, max_depth + lanes> values;
        std::array<std::uint8_t, max_depth + lanes> depths;
        std::array<float, sparse_width> sums;
        for (Index first = 0; first < gemm_shape_.depth; first += max_depth) {
          const Index count = append_nonzero(a + first, std::min(max_depth, gemm_shape_.depth - first),
                                             values.data(), depths.data(), 0);
          accumulate_sparse_row(values.data(), depths.data(), {0, count},
                                create_wide_panel(b.slice_from(first, columns.begin), columns.size()),
                                sums.data(), first > 0);
        }
        consumer.consume({0, 1}, columns, sums.data(), sparse_width);
      });
}

void SparseGemm::compress_block(const StridedMatrix& a, Range rows, Range depths,
                                const CompressedBlock& compressed, float* scratch) {
  const CompressedBlock destination = compressed;
  std::int32_t count = 0;
  for (Index row = 0; row < rows.size(); ++row) {
    const float* source = a.slice_from(rows.begin + row, depths.begin).data;
    if (a.depth_stride != 1) {
      if (row % cache_line_floats == 0) {
        transpose(source, a.depth_stride, scratch, sparse_depth, depths.size(),
                  std::min(cache_line_floats, rows.size() - row));
      }
      source = scratch + row % cache_line_floats * sparse_depth;
    }
    destination.starts[row] = count;
    count = append_nonzero(source, depths.size(), destination.values, destination.depths, count);
  }
  destination.starts[rows.size()] = count;
}

void SparseGemm::run_panel(const Context& context, Index group, Range columns, const RightOperand& b,
                           const StripConsumer& consumer, float* scratch) const {
  const Range rows = row_groups_[group];
  float* const sums = scratch + sparse_packing.size();
  const auto get_strip = [&](Index row) { return Range{row, std::min(row + consumer_strip_rows, rows.end)}; };
  for (Index block = 0; block < depth_blocks_.chunk_count(); ++block) {
    const Range depths = depth_blocks_[block];
    const bool is_last = block + 1 == depth_blocks_.chunk_count();
    const CompressedBlock entries = get_compressed_block(context, group, block);
    RightOperand block_of_b = slice_right_operand(b, depths.begin, columns.begin);
    if (const UnpackedMatrix* matrix = std::get_if<UnpackedMatrix>(&block_of_b)) {
      pack_panels(*matrix, sparse_packing, scratch, {0, depths.size()}, {0, columns.size()});
      block_of_b = sparse_packing.view_panels(scratch);
    }
    const WidePanel panels = create_wide_panel(std::get<PanelMatrix>(block_of_b), columns.size());
    Prefetcher prefetcher(rows.size());
    if (!is_last) {
      std::visit(
          [&](const auto& matrix) {
            add_block_prefetch_region(matrix, depth_blocks_[block + 1], columns, prefetcher);
          },
          b);
    }
    for (Range strip = get_strip(rows.begin); strip.size() > 0; strip = get_strip(strip.end)) {
      if (is_last) {
        prefetcher = Prefetcher(strip.size());
        consumer.add_prefetch_regions(strip, columns, prefetcher);
      }
      for (Index row = strip.begin - rows.begin; row < strip.end - rows.begin; ++row) {
        prefetcher.advance();
        accumulate_sparse_row(entries.values, entries.depths, {entries.starts[row], entries.starts[row + 1]},
                              panels, sums + row * sparse_width, block > 0);
      }
      if (is_last) {
        consumer.consume(strip, columns, sums + (strip.begin - rows.begin) * sparse_width, sparse_width);
      }
    }
  }
}

}  // namespace fastnn::FASTNN_ISA
