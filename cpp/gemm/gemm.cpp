#include "gemm/gemm.h"

#include "base/buffer.h"
#include "gemm/panel_groups.h"

namespace fastnn::FASTNN_ISA {
namespace {

// With at most this many rows, B is not reused enough to amortize packing. It is read in place instead, in
// blocks shallow enough for the hardware to prefetch each of their rows.
constexpr Index max_unpacked_rows = 12;
constexpr Index unpacked_depth = 16;
// A matrix of this many floats stays in L1 regardless of its layout.
constexpr Index l1_resident_size = 4096;
// Tasks with more rows are split, so that idle threads can steal work from a delayed one.
constexpr Index max_task_rows = 960;

bool has_vector_aligned_rows(const UnpackedMatrix& b, const GemmShape& shape) {
  return !b.is_paired() && b.column_stride == 1 && shape.column_count % lanes == 0;
}

bool is_streamed(const RightOperand& b, const GemmShape& shape) {
  const UnpackedMatrix* matrix = std::get_if<UnpackedMatrix>(&b);
  return matrix != nullptr && has_vector_aligned_rows(*matrix, shape) &&
         shape.row_count <= max_unpacked_rows && matrix->row_stride > panel_width;
}

// Returns the top left `block` of `b` as panels, packed into `scratch` unless it is efficient to read in
// place.
PanelMatrix stage_operand(const RightOperand& b, const GemmShape& block, float* scratch) {
  if (const PanelMatrix* packed = std::get_if<PanelMatrix>(&b)) {
    return *packed;
  }
  const auto& matrix = std::get<UnpackedMatrix>(b);
  if (has_vector_aligned_rows(matrix, block) &&
      (block.row_count <= max_unpacked_rows || matrix.row_stride <= panel_width ||
       matrix.row_stride * block.depth <= l1_resident_size)) {
    return {matrix.data, panel_width, matrix.row_stride};
  }
  // One padding row maps the panels to different cache sets.
  const PackedLayout packed_layout{block.depth + 1, block.column_count, matrix.is_paired()};
  pack_panels(matrix, packed_layout, scratch, {0, block.depth}, {0, block.column_count});
  return packed_layout.view_panels(scratch);
}

// Copies a transposed strip to `scratch`: each k is in a different cache line, often in the same few sets.
StridedMatrix stage_operand(const StridedMatrix& a, const GemmShape& strip, float* scratch) {
  if (a.row_stride != 1 || a.depth_stride <= strip_rows || strip.column_count <= panel_width ||
      a.depth_stride * strip.depth <= l1_resident_size) {
    return a;
  }
  for (Index k = 0; k < strip.depth; ++k) {
    const float* source = a.data + a.get_column_offset(k);
    __builtin_prefetch(source + strip_rows + cache_line_floats, 0, 2);
    __builtin_prefetch(source + 2 * strip_rows, 0, 2);
    copy_floats(source, scratch + k * strip_rows, strip.row_count);
  }
  return {scratch, 1, strip_rows};
}

GatheredMatrix stage_operand(const GatheredMatrix& a, const GemmShape& /*strip*/, float* /*scratch*/) {
  return a;
}

// Rows that are contiguous along the depth are prefetched by the hardware, so rereading them for narrow
// blocks is cheap. Deep blocks then avoid most loads and stores of C.
Index get_max_block_depth(const StridedMatrix& a) {
  return a.depth_stride == 1 ? 4 * block_depth : block_depth;
}
Index get_max_block_depth(const GatheredMatrix& /*a*/) { return block_depth; }

// Calls visit(a, b, rows, columns, depths) for each strip of each block, with operands staged.
template <class Left, class Visit>
void for_each_strip(const Left& a, const RightOperand& b, const GemmShape& shape, float* scratch,
                    const Visit& visit) {
  const bool should_stream = is_streamed(b, shape);
  const Partition depth_blocks = Partition::create_with_max_chunk_size(
      shape.depth, should_stream ? unpacked_depth : get_max_block_depth(a));
  // A group of panels reads a prepacked B only once, so its block need not fit in L2.
  const bool is_grouped = shape.row_count <= max_grouped_rows && std::holds_alternative<PanelMatrix>(b);
  const Index max_block_width =
      is_grouped ? block_columns
                 : block_depth * block_columns / std::max(depth_blocks.max_chunk_size(), block_depth);
  const Partition column_blocks = Partition::create_with_max_chunk_size(
      shape.column_count, max_block_width / panel_width * panel_width, panel_width);
  // With a single panel each strip is read once, so it need not fit in L1.
  const Index strip_height = shape.column_count <= panel_width ? 8 * strip_rows : strip_rows;
  for (Index column_block = 0; column_block < column_blocks.chunk_count(); ++column_block) {
    const Range columns = column_blocks[column_block];
    for (Index depth_block = 0; depth_block < depth_blocks.chunk_count(); ++depth_block) {
      const Range depths = depth_blocks[depth_block];
      const PanelMatrix panels = stage_operand(slice_right_operand(b, depths.begin, columns.begin),
                                               {shape.row_count, columns.size(), depths.size()}, scratch);
      for (Index row = 0; row < shape.row_count;) {
        // The last strip has at least `panel_rows` rows.
        const Index remaining_rows = shape.row_count - row;
        const Index count = remaining_rows > strip_height && remaining_rows < strip_height + panel_rows
                                ? strip_height / 2
                                : std::min(remaining_rows, strip_height);
        const Left strip =
            stage_operand(a.slice_from(row, depths.begin), {count, columns.size(), depths.size()},
                          scratch + (block_depth + 1) * block_columns);
        visit(strip, panels, Range{row, row + count}, columns, depths);
        row += count;
      }
    }
  }
}

// Returns the destination of the terms `depths` of a strip. The epilogue follows the last of `depth` terms.
OutputMatrix slice_output(const OutputMatrix& c, Range rows, Range columns, Range depths, Index depth) {
  OutputMatrix output_block = c.slice_from(rows.begin, columns.begin);
  output_block.accumulate = c.accumulate || depths.begin > 0;
  if (depths.end < depth) {
    output_block.epilogue = {};
  }
  return output_block;
}

// Adds the terms `depths` to the strip `sums`, and passes it to `consumer` after the last of `depth` terms.
void run_consumed_strip(const StridedMatrix& strip, const PanelMatrix& panels, OutputMatrix sums,
                        const StripConsumer& consumer, Range rows, Range columns, Range depths, Index depth) {
  const GemmShape size{rows.size(), columns.size(), depths.size()};
  Prefetcher prefetcher(size.count_prefetch_steps());
  if (depths.end == depth) {
    consumer.add_prefetch_regions(rows, columns, prefetcher);
  }
  sums.prefetcher = prefetcher.has_regions() ? &prefetcher : nullptr;
  gemm_tiles(strip, panels, sums, size);
  if (depths.end == depth) {
    consumer.consume(rows, columns, sums.data, sums.row_stride);
  }
}

// With few rows, a large prepacked B arrives from memory about as fast as it is used. Cache blocking has
// nothing to reuse then, and B is instead prefetched one panel ahead. Returns whether this applied.
bool run_prefetched_gemm(const StridedMatrix& a, const RightOperand& b, OutputMatrix c,
                         const GemmShape& shape) {
  constexpr Index min_rows = 4;  // fewer are bound by memory bandwidth alone
  constexpr Index max_rows = 4 * strip_rows;
  const PanelMatrix* panels = std::get_if<PanelMatrix>(&b);
  if (panels == nullptr || shape.row_count < min_rows || shape.row_count > max_rows ||
      shape.depth < block_depth || shape.depth * shape.column_count <= 2 * l1_resident_size ||
      c.prefetcher != nullptr) {
    return false;
  }
  // The last panel prefetches the first one of the next task.
  Prefetcher prefetcher(shape.count_prefetch_steps());
  prefetcher.add_region(panels->data + panels->panel_stride, shape.depth * panels->row_stride,
                        ceil_div(shape.column_count, panel_width), panels->panel_stride);
  c.prefetcher = &prefetcher;
  gemm_tiles(a, *panels, c, shape);
  return true;
}

template <class Left>
void run_blocked_gemm(const Left& a, const RightOperand& b, const OutputMatrix& c, const GemmShape& shape,
                      float* scratch) {
  if (shape.depth * round_up(shape.column_count, panel_width) <= l1_resident_size &&
      shape.row_count <= 8 * strip_rows) {
    gemm_tiles(a, stage_operand(b, shape, scratch), c, shape);  // too small for cache blocking
    return;
  }
  for_each_strip(a, b, shape, scratch,
                 [&](const Left& strip, const PanelMatrix& panels, Range rows, Range columns, Range depths) {
                   gemm_tiles(strip, panels, slice_output(c, rows, columns, depths, shape.depth),
                              {rows.size(), columns.size(), depths.size()});
                 });
}

}  // namespace

RightOperand slice_right_operand(const RightOperand& b, Index k, Index n) {
  return std::visit([&](const auto& matrix) { return RightOperand(matrix.slice_from(k, n)); }, b);
}

void gemm(const StridedMatrix& a, const RightOperand& b, const OutputMatrix& c, const GemmShape& shape,
          float* scratch) {
  if (!run_prefetched_gemm(a, b, c, shape)) {
    run_blocked_gemm(a, b, c, shape, scratch);
  }
}

void gemm_cached(const StridedMatrix& a, const RightOperand& b, const OutputMatrix& c, const GemmShape& shape,
                 float* scratch) {
  run_blocked_gemm(a, b, c, shape, scratch);
}

void gemm(const GatheredMatrix& a, const RightOperand& b, const OutputMatrix& c, const GemmShape& shape,
          float* scratch) {
  run_blocked_gemm(a, b, c, shape, scratch);
}

void gemm(const StridedMatrix& a, const RightOperand& b, const OutputMatrix& c, const StripConsumer& consumer,
          const GemmShape& shape, float* scratch) {
  if (run_prefetched_gemm(a, b, c, shape)) {
    consumer.consume({0, shape.row_count}, {0, shape.column_count}, c.data, c.row_stride);
    return;
  }
  for_each_strip(
      a, b, shape, scratch,
      [&](const StridedMatrix& strip, const PanelMatrix& panels, Range rows, Range columns, Range depths) {
        run_consumed_strip(strip, panels, slice_output(c, rows, columns, depths, shape.depth), consumer, rows,
                           columns, depths, shape.depth);
      });
}

Index get_consumer_scratch_size(const GemmShape& shape) {
  const Index row_count =
      shape.depth > block_depth ? shape.row_count : std::min(shape.row_count, 8 * strip_rows);
  return gemm_scratch_size + row_count * std::min(shape.column_count, block_columns);
}

void gemm(const StridedMatrix& a, const RightOperand& b, const StripConsumer& consumer,
          const GemmShape& shape, float* scratch) {
  for_each_strip(
      a, b, shape, scratch,
      [&](const StridedMatrix& strip, const PanelMatrix& panels, Range rows, Range columns, Range depths) {
        // With a single depth block, a strip is consumed immediately, so all strips share one buffer.
        const Index row = depths.size() == shape.depth ? 0 : rows.begin;
        const OutputMatrix sums{.data = scratch + gemm_scratch_size + row * columns.size(),
                                .row_stride = columns.size(),
                                .accumulate = depths.begin > 0};
        run_consumed_strip(strip, panels, sums, consumer, rows, columns, depths, shape.depth);
      });
}

// Tries each number of column chunks, and selects the partition that minimizes the slowest thread's cost. A
// task's cost is its arithmetic, plus loading its block of B and, at half the weight, its block of A.
TaskGrid::TaskGrid(const GemmShape& shape, int thread_count)
    : is_row_major_(shape.row_count > shape.column_count) {
  constexpr double b_cost = 1.0 * lanes;  // in rows of arithmetic
  constexpr double a_cost = 0.5 * lanes;  // in columns
  double min_cost = std::numeric_limits<double>::infinity();
  const Index min_chunk_count = ceil_div(shape.column_count, block_columns);
  for (Index column_chunk_count = min_chunk_count; column_chunk_count < min_chunk_count + thread_count;
       ++column_chunk_count) {
    const Partition columns(shape.column_count, column_chunk_count, panel_width);
    const Index wave_count =
        ceil_div(columns.chunk_count() * ceil_div(shape.row_count, max_task_rows), thread_count);
    for (const Index task_count : {wave_count * thread_count, (wave_count + 1) * thread_count}) {
      const Partition rows(shape.row_count, task_count / columns.chunk_count(),
                           shape.row_count > Index{8} * panel_rows ? 2 : 1);
      const double cost =
          static_cast<double>(ceil_div(rows.chunk_count() * columns.chunk_count(), thread_count)) *
          (static_cast<double>(rows.max_chunk_size()) + b_cost) *
          (static_cast<double>(round_up(columns.max_chunk_size(), lanes)) + a_cost);
      if (cost < min_cost) {
        min_cost = cost;
        rows_ = rows;
        columns_ = columns;
      }
    }
  }
}

TaskGrid TaskGrid::create_row_partitioned(const GemmShape& shape, int thread_count) {
  TaskGrid grid(shape, thread_count);
  if (shape.row_count >= 2 * strip_rows * thread_count) {
    grid.rows_ =
        Partition(shape.row_count, round_up(ceil_div(shape.row_count, max_task_rows), thread_count), 2);
    grid.columns_ = Partition::create_with_max_chunk_size(shape.column_count, block_columns, panel_width);
    grid.is_row_major_ = true;
  }
  return grid;
}

}  // namespace fastnn::FASTNN_ISA
