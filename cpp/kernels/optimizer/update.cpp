// parameter = rule(parameter, gradient, slots), elementwise and in place, with the rules of update_rules.h.
//
// The gradient, the parameter and the optimizer slots are contiguous and have the same size.
#include "kernels/optimizer/update.h"

#include "base/buffer.h"
#include "kernels/optimizer/update_rules.h"
#include "kernels/registry.h"
#include "simd/row_operations.h"

namespace fastnn::FASTNN_ISA {
namespace {

Kernel create_update_kernel(Call& call) {
  const In gradient = call.input("gradient");
  const GradientSink sink(call, "gradient", gradient.size());
  validate_sink(call, static_cast<bool>(sink), "gradient");
  const ParallelRange parallel_range =
      call.create_parallel_range(gradient.size(), sink.cycles_per_item(), cache_line_floats);
  return [=](Context& context) {
    parallel_range.run(context, [&](Range range, float*) {
      sink.apply_gradient(context, {gradient.data() + range.begin, range.begin, range.size()});
    });
  };
}

}  // namespace

GradientSink::GradientSink(const Call& call, const std::string& name, Index size)
    : target_(call.optional_output(name, size)) {
  if (target_) {
    apply_ = store_gradient;
    cycles_per_item_ = 1.0 / lanes;
  } else if (const std::optional<FusedUpdate> update = call.find_update(name, size)) {
    using Entry = std::pair<std::string_view, decltype(&GradientSink::configure_rule<Sgd>)>;
    static constexpr std::array<Entry, 7> rules{
        {{"sgd", &GradientSink::configure_rule<Sgd>},
         {"momentum", &GradientSink::configure_rule<Momentum<false>>},
         {"nesterov", &GradientSink::configure_rule<Momentum<true>>},
         {"adam", &GradientSink::configure_rule<Adam>},
         {"adamw", &GradientSink::configure_rule<AdamW>},
         {"rmsprop", &GradientSink::configure_rule<RmsProp<Sgd>>},
         {"rmsprop_momentum", &GradientSink::configure_rule<RmsProp<Momentum<false>>>}}};
    const auto* rule = std::ranges::find(rules, update->algorithm, &Entry::first);
    call.require(rule != rules.end(), "the update of '", name, "' has the algorithm '", update->algorithm,
                 "', expected sgd, momentum, nesterov, adam, adamw, rmsprop or rmsprop_momentum");
    (this->*rule->second)(call, *update);
  }
}

template <class Rule>
void GradientSink::configure_rule(const Call& call, const FusedUpdate& update) {
  call.require(
      std::ssize(update.slots) == Rule::slot_count && update.coefficients.size() == Rule::coefficient_count,
      "the update '", update.algorithm, "' has ", update.slots.size(), " slots and ",
      update.coefficients.size(), " coefficients, expected ", Rule::slot_count, " and ",
      Rule::coefficient_count);
  target_ = update.parameter;
  std::copy_n(update.slots.begin(), Rule::slot_count, slots_.begin());
  coefficients_ = update.coefficients;
  scale_ = update.scale;
  adjustments_ = update.adjustments;
  const bool adjusts_gradient = scale_ || adjustments_.clip_limit < infinity || adjustments_.l2_decay != 0 ||
                                adjustments_.l1_decay != 0;
  apply_ = adjusts_gradient ? apply_update<Rule, true> : apply_update<Rule, false>;
  cycles_per_item_ = Rule::cycles / lanes;
}

template <class Rule, bool AdjustsGradient>
void GradientSink::apply_update(const GradientSink& sink, Context& context, const Block& block) {
  const Rule rule(sink.coefficients_.data());
  const auto adjust_gradient =
      [scale = Vector(sink.scale_ ? *sink.scale_.data() : 1), limit = Vector(sink.adjustments_.clip_limit),
       l2_decay = Vector(sink.adjustments_.l2_decay), l1_decay = Vector(sink.adjustments_.l1_decay)](
          Vector gradient, Vector parameter) FASTNN_INLINE_LAMBDA {
        return xsimd::fma(l2_decay, parameter, clip(gradient * scale, -limit, limit)) +
               multiply_by_sign(l1_decay, parameter);
      };
  float* const parameters = sink.target_.data();
  const std::array<float*, 2> slots{sink.slots_[0].data(), sink.slots_[1].data()};
  // Contiguous rows are processed as one row, with one masked tail.
  const bool is_contiguous =
      block.values_stride == block.column_count && block.offset_stride == block.column_count;
  const Index row_count = is_contiguous ? 1 : block.row_count;
  const Index column_count = is_contiguous ? block.row_count * block.column_count : block.column_count;
  Vector nan_flags(0.0F);  // x - x is zero, or NaN if x is not finite
  for (Index row = 0; row < row_count; ++row) {
    const float* gradient = block.values + row * block.values_stride;
    const Index first = block.offset + row * block.offset_stride;
    for_each_vector(column_count, [&](Index column, auto access) FASTNN_INLINE_LAMBDA {
      const Index offset = first + column;
      Vector slot[2] = {Vector(0.0F), Vector(0.0F)};  // NOLINT(*-avoid-c-arrays)
      for (int index = 0; index < Rule::slot_count; ++index) {
        slot[index] = access.load(slots[index] + offset);
      }
      const Vector parameter = access.load(parameters + offset);
      const Vector raw_gradient = access.load(gradient + column);
      const Vector updated =
          rule(parameter, AdjustsGradient ? adjust_gradient(raw_gradient, parameter) : raw_gradient, slot);
      access.store(parameters + offset, updated);
      for (int index = 0; index < Rule::slot_count; ++index) {
        access.store(slots[index] + offset, slot[index]);
      }
      const Vector value_to_check = access.fill_unused_lanes(
          Rule::squared_slot < 0 ? updated : updated + slot[std::max(Rule::squared_slot, 0)], 0.0F);
      nan_flags = nan_flags | (value_to_check - value_to_check);  // NOLINT(misc-redundant-expression)
    });
  }
  if (xsimd::any(xsimd::isnan(nan_flags))) {
    context.diverged.store(true, std::memory_order_relaxed);
  }
}

void GradientSink::store_gradient(const GradientSink& sink, Context& /*context*/, const Block& block) {
  for (Index row = 0; row < block.row_count; ++row) {
    copy_floats(block.values + row * block.values_stride,
                sink.target_.data() + block.offset + row * block.offset_stride, block.column_count);
  }
}

PartialSums::PartialSums(Call& call, const GradientSink& sink, Index size, Index part_count)
    : sink_(sink), part_count_(part_count), stride_(round_up(size, cache_line_floats)) {
  if (sink) {
    offset_ = call.reserve_shared(checked_multiply(part_count, stride_));
    parallel_range_ = call.create_parallel_range(
        size, sink.cycles_per_item() + 2.0 * static_cast<double>(part_count) / lanes, cache_line_floats);
  }
}

Index PartialSums::choose_part_count(Index size, Index chunk_count, double cycles) {
  // Writing and summing a part takes about four cycles per vector, which is limited to about 1% of `cycles`.
  const double max_profitable_parts = cycles / (400.0 * static_cast<double>(ceil_div(size, lanes)) + 20000);
  constexpr double max_part_count = 64;
  const auto parts = static_cast<std::uint64_t>(std::clamp(max_profitable_parts, 1.0, max_part_count));
  return std::min(chunk_count, static_cast<Index>(std::bit_floor(parts)));
}

void PartialSums::reduce_parts(Context& context) const {
  if (!sink_) {
    return;
  }
  parallel_range_.run(context, [&](Range range, float*) {
    constexpr Index chunk_size = 1024;  // stays in L1 between the sum and the sink
    for (Index first = range.begin; first < range.end; first += chunk_size) {
      const Index count = std::min(chunk_size, range.end - first);
      float* sums = get_part(context, 0) + first;
      sum_columns(sums + stride_, stride_, part_count_ - 1, count, sums, true);
      sink_.apply_gradient(context, {sums, first, count});
    }
  });
}

void add_update_kernels(Registry& registry) {
  registry["assign"] = [](Call& call) -> Kernel {
    const In x = call.input("x");
    const Out parameter = call.get_state("parameter", x.size());
    return [=](Context&) { copy_floats(x.data(), parameter.data(), x.size()); };
  };
  registry["update"] = create_update_kernel;
}

}  // namespace fastnn::FASTNN_ISA
