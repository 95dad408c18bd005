// The groups of a direct convolution, and the order of taps and channels in a patch.
#pragma once

#include "gemm/pack.h"
#include "kernels/common/precision.h"
#include "kernels/convolution/bands.h"

namespace fastnn::FASTNN_ISA {

// The partition of input and output channels into groups.
struct Groups {
  Index count;
  Index inputs_per_group;  // channels
  Index outputs_per_group;
  bool is_paired;

  Groups(const Call& call, Index input_count, Index output_count)
      : count(call.get_integer("groups", 1)),
        inputs_per_group(input_count / count),
        outputs_per_group(output_count / count),
        is_paired(uses_bfloat16(call) && !is_depthwise()) {
    call.require(input_count % count == 0 && output_count % count == 0, "'groups' is ", count,
                 ", expected a divisor of both ", input_count, " input channels and ", output_count,
                 " output channels");
  }

  bool is_depthwise() const { return count > 1 && inputs_per_group == 1 && outputs_per_group == 1; }
  // Depthwise groups are the lanes of one GEMM. Otherwise each group has its own GEMM.
  Index gemm_count() const { return is_depthwise() ? 1 : count; }
  Index column_count() const { return is_depthwise() ? count : outputs_per_group; }
  // The forward GEMM's depth per tap. In bfloat16, adjacent channels are paired.
  Index depth() const { return get_stored_depth(inputs_per_group, is_paired); }
  PackedLayout get_packed_layout(Index tap_count) const {
    return {checked_multiply(tap_count, depth()), outputs_per_group, is_paired};
  }
  Index get_packed_size(Index tap_count) const {
    return checked_multiply(count, is_depthwise() ? tap_count : get_packed_layout(tap_count).size());
  }
};

struct Tap {
  Index row;
  Index column;
};

// Returns the taps in the order of the packed weights. If `is_transposed`, each subgrid's taps are
// contiguous.
inline std::vector<Tap> get_ordered_taps(const Window& window, bool is_transposed) {
  std::vector<Tap> taps(window.tap_count());
  for (Index tap = 0; tap < window.tap_count(); ++tap) {
    taps[tap] = {tap / window.columns.size, tap % window.columns.size};
  }
  if (is_transposed) {
    std::ranges::sort(taps, {}, [&](Tap tap) {
      return std::tuple(tap.row * window.rows.dilation % window.rows.stride,
                        tap.column * window.columns.dilation % window.columns.stride, tap.row, tap.column);
    });
  }
  return taps;
}

inline std::vector<Tap> get_tap_shifts(const Window& window) {
  std::vector<Tap> shifts = get_ordered_taps(window, false);
  for (Tap& tap : shifts) {
    tap = {window.rows.get_tap_offset(tap.row), window.columns.get_tap_offset(tap.column)};
  }
  return shifts;
}

// Returns the offset of every `channel_stride`-th channel of each tap.
inline std::vector<Index> compute_patch_offsets(const Bands& bands, const std::vector<Tap>& shifts,
                                                Index channel_count, Index channel_stride = 1) {
  std::vector<Index> offsets(shifts.size() * ceil_div(channel_count, channel_stride));
  auto next = offsets.begin();
  for (const Tap shift : shifts) {
    const Index first = bands.get_tap_offset(shift.row, shift.column);
    for (Index channel = 0; channel < channel_count; channel += channel_stride) {
      *next++ = first + channel;
    }
  }
  return offsets;
}

}  // namespace fastnn::FASTNN_ISA
