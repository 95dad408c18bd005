// The destination of a parameter's gradient: an output tensor, or a fused optimizer update.
#pragma once

#include "core/kernel.h"
#include "gemm/prefetcher.h"
#include "simd/vector.h"

namespace fastnn::FASTNN_ISA {

// The gradient `name` is either stored in the output of that name, or consumed by the call's fused update of
// that name. If the call has neither, the sink is disabled.
class GradientSink {
 public:
  GradientSink() = default;
  GradientSink(const Call& call, const std::string& name, Index size);

  explicit operator bool() const { return apply_ != nullptr; }
  double cycles_per_item() const { return cycles_per_item_; }

  // A block of the gradient, and its offset in the parameter.
  struct Block {
    const float* values;
    Index offset;
    Index column_count;
    Index row_count = 1;
    Index values_stride = 0;
    Index offset_stride = 0;
  };

  // Adds the memory that `apply_gradient` will access to `prefetcher`, unless it is small enough to stay in
  // cache.
  void add_prefetch_regions(const Block& block, Prefetcher& prefetcher) const {
    constexpr Index max_cached_size = 16384;
    for (const Out& tensor : {target_, slots_[0], slots_[1]}) {
      if (tensor && tensor.size() > max_cached_size) {
        prefetcher.add_region(tensor.data() + block.offset, block.column_count, block.row_count,
                              block.offset_stride);
      }
    }
  }

  // Each element must be passed exactly once per optimizer update.
  void apply_gradient(Context& context, const Block& block) const { apply_(*this, context, block); }

 private:
  template <class Rule>
  void configure_rule(const Call& call, const FusedUpdate& update);
  template <class Rule, bool AdjustsGradient>
  static void apply_update(const GradientSink& sink, Context& context, const Block& block);
  static void store_gradient(const GradientSink& sink, Context& context, const Block& block);

  void (*apply_)(const GradientSink&, Context&, const Block&) = nullptr;
  double cycles_per_item_ = 0;
  Out target_;
  std::array<Out, 2> slots_;
  In coefficients_;
  In scale_;
  GradientAdjustments adjustments_;
};

// Throws unless the sink of the gradient `name` `is_enabled`.
inline void validate_sink(const Call& call, bool is_enabled, const char* name) {
  call.require(is_enabled, "the gradient '", name,
               "' has no destination, expected an output or a fused update of that name");
}

// Split-K reduction: tasks accumulate a gradient in `part_count` separate buffers, which are then summed in
// order. `part_count` depends only on shapes, so the result is independent of the thread count.
class PartialSums {
 public:
  PartialSums(Call& call, const GradientSink& sink, Index size, Index part_count);

  // Returns the part count for a gradient of `size` floats whose reduction takes `cycles` and can be split
  // into at most `chunk_count` parts.
  static Index choose_part_count(Index size, Index chunk_count, double cycles);

  explicit operator bool() const { return static_cast<bool>(sink_); }
  float* get_part(const Context& context, Index index) const {
    return context.shared + offset_ + index * stride_;
  }
  // Sums the parts and passes the result to the sink.
  void reduce_parts(Context& context) const;

 private:
  GradientSink sink_;
  Index part_count_;
  Index stride_;
  Index offset_ = 0;
  ParallelRange parallel_range_;
};

}  // namespace fastnn::FASTNN_ISA
