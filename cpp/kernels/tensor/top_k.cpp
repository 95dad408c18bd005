// y[o, r, i] = the m of the r-th largest x[o, m, i] or, with the flag "smallest", of the r-th smallest.
//
// x is row-major (outer, middle, inner) and may be ragged. y is (outer, k, inner) in int32, and is
// overwritten. Equal values keep their order, and NaN comes last.
#include "kernels/common/axes.h"
#include "kernels/registry.h"

namespace fastnn::FASTNN_ISA {
namespace {

// Finds the first k of one row. It works on int32 keys, of which the largest comes first.
class TopSelector {
 public:
  static Index get_scratch_size(Index max_length) { return 5 * get_capacity(max_length); }

  TopSelector(Index k, bool is_smallest, Index max_length, float* scratch)
      : k_(k),
        sign_(is_smallest ? -1 : 0),
        pairs_(reinterpret_cast<std::int64_t*>(scratch)),
        keys_(reinterpret_cast<std::int32_t*>(scratch + 2 * get_capacity(max_length))),
        positions_(keys_ + get_capacity(max_length)),
        order_(positions_ + get_capacity(max_length)) {}

  // Writes the k indices to `destination`, `stride` apart.
  void select_top(const float* row, Index length, std::int32_t* destination, Index stride) const {
    // With 2 k groups, about 1.4 k values reach the threshold.
    const Index group_count = round_up(2 * k_, lanes);
    const bool is_filtered = length >= 2 * group_count;
    Index count = length;
    if (is_filtered) {
      count = collect_candidates(row, length, find_threshold(row, length, group_count));
    } else {
      for_each_vector(length, [&](Index index, auto access) {
        store_integers(FullAccess(), keys_ + index, load_keys(access, row + index));
      });
    }
    sort_keys(count);
    for (Index rank = 0; rank < k_; ++rank) {
      destination[rank * stride] = is_filtered ? positions_[order_[rank]] : order_[rank];
    }
  }

 private:
  static constexpr std::int32_t infinity_key = 0x7F800000;
  static constexpr std::int32_t nan_key = -infinity_key - 1;
  // Counting takes count^2 / lanes steps without a branch, and a comparison sort mispredicts often.
  static constexpr Index max_counted_keys = 32 * lanes;

  static Index get_capacity(Index max_length) { return round_up(max_length + 1, lanes); }

  // Unused lanes get the key of NaN.
  template <class Access>
  FASTNN_INLINE IntVector load_keys(const Access& access, const float* source) const {
    const IntVector bits = xsimd::bitwise_cast<std::int32_t>(
        access.fill_unused_lanes(access.load(source), std::numeric_limits<float>::quiet_NaN()));
    const IntVector magnitude = bits & IntVector(0x7FFFFFFF);
    const IntVector sign = (bits >> 31) ^ IntVector(sign_);
    return xsimd::select(magnitude > IntVector(infinity_key), IntVector(nan_key), (magnitude ^ sign) - sign);
  }

  // Returns a key that at least k values reach: the k-th largest maximum of `group_count` disjoint groups.
  std::int32_t find_threshold(const float* row, Index length, Index group_count) const {
    std::fill_n(keys_, group_count, nan_key);
    for (Index first = 0; first < length; first += group_count) {
      for_each_vector(std::min(group_count, length - first),
                      [*this, source = row + first](Index index, auto access) FASTNN_INLINE_LAMBDA {
                        store_integers(FullAccess(), keys_ + index,
                                       xsimd::max(load_integers(FullAccess(), keys_ + index),
                                                  load_keys(access, source + index)));
                      });
    }
    sort_keys(group_count);
    return keys_[order_[k_ - 1]];
  }

  // Stores the keys that reach `threshold` and their positions, and returns their count.
  Index collect_candidates(const float* row, Index length, std::int32_t threshold) const {
    Index count = 0;
    for_each_vector(
        length, [*this, row, length, threshold, &count](Index index, auto access) FASTNN_INLINE_LAMBDA {
          const IntVector keys = load_keys(access, row + index);
          auto mask = xsimd::batch_bool_cast<float>(keys >= IntVector(threshold)).mask();
          if (mask == 0) {
            return;
          }
          std::array<std::int32_t, lanes> lane_keys{};
          store_integers(FullAccess(), lane_keys.data(), keys);
          for (; mask != 0 && index + std::countr_zero(mask) < length; mask &= mask - 1, ++count) {
            keys_[count] = lane_keys[std::countr_zero(mask)];
            positions_[count] = static_cast<std::int32_t>(index + std::countr_zero(mask));
          }
        });
    return count;
  }

  // Sets the first k of `order_` to the indices of the largest of `count` keys, in stable descending order.
  void sort_keys(Index count) const {
    if (count <= max_counted_keys) {
      count_ranks(count);
      return;
    }
    for (Index index = 0; index < count; ++index) {
      pairs_[index] = -Index{keys_[index]} * (Index{1} << 32) + index;
    }
    std::nth_element(pairs_, pairs_ + k_ - 1, pairs_ + count);
    std::sort(pairs_, pairs_ + k_);
    for (Index rank = 0; rank < k_; ++rank) {
      order_[rank] = static_cast<std::int32_t>(pairs_[rank] & 0x7FFFFFFF);
    }
  }

  // The rank of a key is the number of larger keys, plus that of earlier equal ones.
  void count_ranks(Index count) const {
    for (Index first = 0; first < count; first += lanes) {
      const Index end = std::min(first + lanes, count);
      const IntVector keys = load_integers(FullAccess(), keys_ + first);
      IntVector thresholds = keys - IntVector(1);
      IntVector ranks(0);
      const auto count_key = [&](Index other) FASTNN_INLINE_LAMBDA {
        ranks = xsimd::incr_if(ranks, IntVector(keys_[other]) > thresholds);
      };
      for (Index other = 0; other < first; ++other) {
        count_key(other);
      }
      for (Index other = first; other < end; ++other) {
        thresholds =
            xsimd::incr_if(thresholds, get_lane_indices<std::int32_t>() == broadcast_index(other - first));
        count_key(other);
      }
      for (Index other = end; other < count; ++other) {
        count_key(other);
      }
      std::array<std::int32_t, lanes> lane_ranks{};
      store_integers(FullAccess(), lane_ranks.data(), ranks);
      for (Index index = first; index < end; ++index) {
        order_[lane_ranks[index - first]] = static_cast<std::int32_t>(index);
      }
    }
  }

  Index k_;
  std::int32_t sign_;  // -1 reverses the order
  std::int64_t* pairs_;
  std::int32_t* keys_;
  std::int32_t* positions_;  // in the row, of each key
  std::int32_t* order_;
};

Kernel create_top_k_kernel(Call& call) {
  const In x = call.input("x");
  const Axes axes(call, x, "x");
  const Index k = call.get_integer("k", 1);
  const IndicesOut y = call.output<std::int32_t>("y", checked_multiply(axes.outer * axes.inner, k));
  for (Index outer = 0; outer < (axes.is_ragged() ? axes.outer : 1); ++outer) {
    call.require(k <= axes.get_length(outer), "'k' is ", k, ", expected at most the length ",
                 axes.get_length(outer), " of 'x'");
  }
  const Index max_length = axes.max_length();
  const Index selector_size = TopSelector::get_scratch_size(max_length);
  call.reserve_scratch(selector_size + (axes.inner > 1 ? max_length : 0));
  const ParallelRange parallel_range = call.create_parallel_range(
      axes.outer * axes.inner, static_cast<double>(100 + 30 * k + axes.mean_length()));
  return [=, inner = axes.inner, is_smallest = call.get_flag("smallest")](Context& context) {
    parallel_range.run(context, [&](Range tasks, float* scratch) {
      const TopSelector selector(k, is_smallest, max_length, scratch);
      for (Index task = tasks.begin; task < tasks.end; ++task) {
        const Index outer = task / inner;
        const Index length = axes.get_length(outer);
        const float* row = x.data() + axes.get_start(outer) * inner + task % inner;
        for (Index index = 0; inner > 1 && index < length; ++index) {
          scratch[selector_size + index] = row[index * inner];
        }
        selector.select_top(inner > 1 ? scratch + selector_size : row, length,
                            y.data() + outer * k * inner + task % inner, inner);
      }
    });
  };
}

}  // namespace

void add_top_k_kernels(Registry& registry) { registry["top_k"] = create_top_k_kernel; }

}  // namespace fastnn::FASTNN_ISA
