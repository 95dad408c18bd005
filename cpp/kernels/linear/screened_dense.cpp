// y = x W + bias wherever that may be the maximum of its row, and a smaller value than the maximum elsewhere.
//
// The maximum and argmax of each row are therefore bit-identical to those of the kernel "dense", for a
// quarter of its memory traffic. An int8 copy of W gives an estimate of each output, with an error of at most
//
//     sum(abs(x)) * scale * error_factor,    where scale = max(abs(column of W)) / 127
//
// Outputs whose upper bound reaches the row's largest lower bound are recomputed in float32. The others keep
// their upper bound. Shapes and "transposed" are those of dense.cpp.
//
// The kernel "quantize_matrix" writes the copy in panels of `quantized_panel_width` columns. Each 32-bit lane
// holds four consecutive values of one column, and both axes are padded with zeros.
#include "gemm/gemm.h"
#include "kernels/registry.h"
#include "simd/math.h"

namespace fastnn::FASTNN_ISA {
namespace {

// Four independent sums hide the latency of an FMA, even for one row.
constexpr int quantized_panel_vectors = 4;
constexpr Index quantized_panel_width = quantized_panel_vectors * lanes;
constexpr Index bytes_per_lane = 4;
// No sum overflows while the norm of a row and the scale of a column are below this limit.
constexpr float max_screened_magnitude = 1e17F;

struct QuantizedLayout {
  Index depth;
  Index column_count;
  bool is_transposed;

  static QuantizedLayout create(const Call& call, In weight) {
    const bool is_transposed = call.get_flag("transposed");
    const Index depth = is_transposed ? weight.column_count() : weight.row_count();
    return {depth, weight.size() / depth, is_transposed};
  }

  Index padded_depth() const { return round_up(depth, bytes_per_lane); }
  Index padded_column_count() const { return round_up(column_count, quantized_panel_width); }
  Index byte_count() const { return checked_multiply(padded_depth(), padded_column_count()); }
  // In 32-bit lanes. `column` is a multiple of the panel width.
  Index get_panel_offset(Index column) const { return column * padded_depth() / bytes_per_lane; }
  UnpackedMatrix view_columns(const float* weight, Index column) const {
    return (is_transposed ? UnpackedMatrix{weight, 1, depth} : UnpackedMatrix{weight, column_count, 1})
        .slice_from(0, column);
  }
};

// Quantizes `depth` vectors, one column in each lane, and returns the scales. A column that is too large or
// not finite gets the scale NaN, which makes it a candidate in every row.
Vector quantize_columns(const float* values, Index depth, std::int32_t* destination) {
  Vector magnitude(1e-25F);  // keeps the scale a normal number
  Mask is_bounded(true);
  for (Index k = 0; k < depth; ++k) {
    const Vector value = xsimd::abs(FullAccess::load(values + k * lanes));
    is_bounded = is_bounded && value < Vector(max_screened_magnitude);
    magnitude = xsimd::max(magnitude, value);
  }
  const Vector scale = magnitude / Vector(127.0F);
  for (Index first = 0; first < depth; first += bytes_per_lane, destination += quantized_panel_width) {
    IntVector bytes(0);
    for (Index k = first; k < std::min(first + bytes_per_lane, depth); ++k) {
      const Vector quotient = zero_where(!is_bounded, FullAccess::load(values + k * lanes) / scale);
      bytes |= (xsimd::nearbyint_as_int(quotient) & IntVector(0xff)) << static_cast<int>(8 * (k - first));
    }
    store_integers(FullAccess(), destination, bytes);
  }
  return xsimd::select(is_bounded, scale, Vector(std::numeric_limits<float>::quiet_NaN()));
}

Kernel create_quantize_matrix_kernel(Call& call) {
  const In weight = call.input("weight");
  const QuantizedLayout layout = QuantizedLayout::create(call, weight);
  const IndicesOut quantized =
      call.output<std::int8_t>("quantized", layout.byte_count()).reinterpret_as<std::int32_t>();
  const Out scales = call.output("scales", layout.padded_column_count());
  const ParallelRange parallel_range = call.create_parallel_range(
      layout.padded_column_count(), 2.0 * static_cast<double>(layout.depth), quantized_panel_width);
  call.reserve_scratch(checked_multiply(layout.depth, lanes));
  return [=](Context& context) {
    parallel_range.run(context, [&](Range columns, float* values) {
      for (Index column = columns.begin; column < columns.end; column += lanes) {
        if (const Index count = std::min(lanes, layout.column_count - column); count > 0) {
          pack_panels(layout.view_columns(weight.data(), column), {layout.depth, count}, values,
                      {0, layout.depth}, {0, count});
        } else {
          zero_floats(values, layout.depth * lanes);
        }
        const Index panel_column = column % quantized_panel_width;
        std::int32_t* panel = quantized.data() + layout.get_panel_offset(column - panel_column);
        FullAccess::store(scales.data() + column,
                          quantize_columns(values, layout.depth, panel + panel_column));
      }
    });
  };
}

// The rows that share the conversion of a weight to float32.
constexpr Index max_quantized_tile_rows = 4;

// sums (Rows, Vectors * lanes) = x (Rows, depth) times the columns of a panel that begin at `panel`. `depth`
// is padded. The row stride of `sums` is the panel width.
template <int Rows, int Vectors>
void multiply_quantized_tile(const float* x, const std::int32_t* panel, Index depth, float* sums) {
  constexpr Index prefetch_lane_count = 512;
  Vector totals[Rows][Vectors] = {};  // NOLINT(*-avoid-c-arrays): std::array drops vector alignment
  for (Index k = 0; k < depth; k += bytes_per_lane, panel += quantized_panel_width) {
    for (Index index = 0; index < quantized_panel_width; index += cache_line_floats) {
      __builtin_prefetch(panel + prefetch_lane_count + index);
    }
#pragma GCC unroll 4
    for (int byte = 0; byte < bytes_per_lane; ++byte) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) {
        const IntVector bytes = load_integers(FullAccess(), panel + v * lanes);
        const Vector weights = xsimd::to_float((bytes << (24 - 8 * byte)) >> 24);
#pragma GCC unroll 4
        for (int row = 0; row < Rows; ++row) {
          totals[row][v] = xsimd::fma(Vector(x[row * depth + k + byte]), weights, totals[row][v]);
        }
      }
    }
  }
#pragma GCC unroll 16
  for (int index = 0; index < Rows * Vectors; ++index) {
    FullAccess::store(sums + index / Vectors * quantized_panel_width + index % Vectors * lanes,
                      totals[index / Vectors][index % Vectors]);
  }
}

// A tile has at most eight sums, which leaves registers for its operands.
template <int Rows>
void multiply_quantized_panel(const float* x, const std::int32_t* panel, Index depth, float* sums) {
  constexpr int vector_count = Rows > 2 ? quantized_panel_vectors / 2 : quantized_panel_vectors;
  for (Index column = 0; column < quantized_panel_width; column += vector_count * lanes) {
    multiply_quantized_tile<Rows, vector_count>(x, panel + column, depth, sums + column);
  }
}

constexpr std::array quantized_kernels_by_height{multiply_quantized_panel<1>, multiply_quantized_panel<2>,
                                                 multiply_quantized_panel<3>, multiply_quantized_panel<4>};

class ScreenedDense {
 public:
  explicit ScreenedDense(Call& call)
      : x_(call.input("x")),
        weight_(call.input("weight")),
        layout_(QuantizedLayout::create(call, weight_)),
        quantized_(
            call.input<std::int8_t>("quantized", layout_.byte_count()).reinterpret_as<const std::int32_t>()),
        scales_(call.input("scales", layout_.padded_column_count())),
        bias_(call.optional_input("bias", layout_.column_count)),
        y_(call.output("y", checked_multiply(x_.row_count(), layout_.column_count))),
        row_count_(x_.row_count()),
        thread_count_(call.request_threads(estimate_gemm_cycles(get_shape()))),
        columns_(layout_.column_count, Index{8} * thread_count_, quantized_panel_width),
        padded_x_offset_(call.reserve_shared(checked_multiply(row_count_, layout_.padded_depth()))),
        errors_offset_(call.reserve_shared(row_count_)),
        thresholds_offset_(call.reserve_shared(checked_multiply(row_count_, columns_.chunk_count()))) {
    call.require(x_.column_count() == layout_.depth, "'x' has ", x_.column_count(), " columns, expected ",
                 layout_.depth, " to match 'weight'");
    call.reserve_scratch(
        std::max(gemm_scratch_size, checked_multiply(row_count_, quantized_panel_width + lanes)));
    call.requirements.flops = count_gemm_flops(get_shape());
  }

  void operator()(Context& context) const {
    for (Index row = 0; row < row_count_; ++row) {
      prepare_row(context, row);
    }
    context.team.parallel_for(columns_.chunk_count(), thread_count_,
                              [&](Index chunk, float* scratch) { compute_bounds(context, chunk, scratch); });
    context.team.parallel_for(columns_.chunk_count(), thread_count_, [&](Index chunk, float* scratch) {
      for (Index row = 0; row < row_count_; ++row) {
        const float* thresholds = get_thresholds(context, row);
        recompute_candidates(row, columns_[chunk],
                             *std::max_element(thresholds, thresholds + columns_.chunk_count()), scratch);
      }
    });
  }

 private:
  GemmShape get_shape() const { return {row_count_, layout_.column_count, layout_.depth}; }

  // The largest lower bound of `row` in each chunk of columns.
  float* get_thresholds(const Context& context, Index row) const {
    return context.shared + thresholds_offset_ + row * columns_.chunk_count();
  }

  // Pads the row, and stores its error bound for a scale of 1. That is NaN if the row may overflow.
  void prepare_row(const Context& context, Index row) const {
    const float* source = x_.data() + row * layout_.depth;
    float* padded = context.shared + padded_x_offset_ + row * layout_.padded_depth();
    std::fill(std::copy_n(source, layout_.depth, padded), padded + layout_.padded_depth(), 0.0F);
    Vector magnitudes(0.0F);
    for_each_vector(layout_.depth,
                    [&](Index k, auto access) { magnitudes += xsimd::abs(access.load(source + k)); });
    const float norm = xsimd::reduce_add(magnitudes);
    // Quantization contributes 0.5. The estimate and the float32 sum each round about `depth` times, by 2^-24
    // of at most 127. The third such term covers the norm and the remaining operations.
    const float error_factor = 0.5F + 3 * 128 * 0x1p-24F * static_cast<float>(layout_.depth + 16);
    context.shared[errors_offset_ + row] =
        norm < max_screened_magnitude ? norm * error_factor : std::numeric_limits<float>::quiet_NaN();
  }

  void compute_bounds(const Context& context, Index chunk, float* sums) const {
    const Range columns = columns_[chunk];
    const Index depth = layout_.padded_depth();
    float* const thresholds = sums + row_count_ * quantized_panel_width;  // a vector for each row
    std::fill_n(thresholds, row_count_ * lanes, -infinity);
    for (Index column = columns.begin; column < columns.end; column += quantized_panel_width) {
      const std::int32_t* panel = quantized_.data() + layout_.get_panel_offset(column);
      for (Index row = 0; row < row_count_; row += max_quantized_tile_rows) {
        const auto multiply =
            quantized_kernels_by_height[std::min(row_count_ - row, max_quantized_tile_rows) - 1];
        multiply(context.shared + padded_x_offset_ + row * depth, panel, depth,
                 sums + row * quantized_panel_width);
      }
      for (Index row = 0; row < row_count_; ++row) {
        store_bounds(context, row, {column, std::min(column + quantized_panel_width, columns.end)},
                     sums + row * quantized_panel_width, thresholds + row * lanes);
      }
    }
    for (Index row = 0; row < row_count_; ++row) {
      get_thresholds(context, row)[chunk] = xsimd::reduce_max(FullAccess::load(thresholds + row * lanes));
    }
  }

  // Stores upper bounds in y, and raises the vector at `threshold` to the lower bounds that are not NaN. The
  // bias is added last, as in the GEMM, so its rounding is monotonic and preserves the bounds.
  void store_bounds(const Context& context, Index row, Range columns, const float* sums,
                    float* threshold) const {
    constexpr float underflow_error = 1e-12F;  // exceeds all flushed denormals times the largest scale
    const Vector unit_error(context.shared[errors_offset_ + row]);
    for_each_vector(columns, [&](Index column, auto access) {
      const Vector scale = access.load(scales_.data() + column);
      const Vector estimate = FullAccess::load(sums + column - columns.begin) * scale;
      const Vector error = xsimd::fma(unit_error, scale, Vector(underflow_error));
      const Vector bias = bias_ ? access.load(bias_.data() + column) : Vector(0.0F);
      access.store(y_.data() + row * layout_.column_count + column, (estimate + error) + bias);
      const Vector lower = access.fill_unused_lanes((estimate - error) + bias, -infinity);
      const Vector previous = FullAccess::load(threshold);
      FullAccess::store(threshold, xsimd::select(lower > previous, lower, previous));
    });
  }

  void recompute_candidates(Index row, Range columns, float threshold, float* scratch) const {
    float* const y = y_.data() + row * layout_.column_count;
    const OutputMatrix output{y, layout_.column_count, {.bias = bias_.data()}};
    for_each_vector(columns, [&](Index column, auto access) {
      const Mask is_candidate = !(access.load(y + column) < Vector(threshold));
      if (xsimd::any(is_candidate)) {
        gemm(StridedMatrix{x_.data() + row * layout_.depth, layout_.depth, 1},
             layout_.view_columns(weight_.data(), column), output.slice_from(0, column),
             {1, std::min(lanes, columns.end - column), layout_.depth}, scratch);
      }
    });
  }

  In x_;
  In weight_;
  QuantizedLayout layout_;
  IndicesIn quantized_;
  In scales_;
  In bias_;
  Out y_;
  Index row_count_;
  int thread_count_;
  Partition columns_;
  Index padded_x_offset_;
  Index errors_offset_;
  Index thresholds_offset_;
};

}  // namespace

void add_screened_dense_kernels(Registry& registry) {
  registry["quantize_matrix"] = create_quantize_matrix_kernel;
  registry["screened_dense"] = create_kernel<ScreenedDense>;
}

}  // namespace fastnn::FASTNN_ISA
