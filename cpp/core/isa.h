// The interface of one instruction set's build of the kernels.
#pragma once

#include "core/kernel.h"

namespace fastnn {

// A view of a user's array, with any numeric dtype, byte order, strides and alignment.
struct ArrayView {
  const char* data = nullptr;
  char kind = 'f';  // NumPy's dtype kind: b, i, u or f
  Index item_bytes = 4;
  bool swapped = false;
  Shape shape;
  Shape strides;                 // in bytes
  bool reads_residuals = false;  // read each element's float32 rounding error instead of the element
};

// `count` rows of an array: those listed in `order` if it is not null, else those from `first` on.
struct RowSelection {
  const Index* order;
  Index first;
  Index count;
};

// The values that a `RowReader` produces. Both int32 conversions saturate, and read NaN as the minimum.
enum class Conversion : std::uint8_t {
  float32,
  int32,        // rounds a fraction down
  exact_int32,  // reads a fraction as the minimum
};

// Converts `elements` of the selected rows, indexed in C order.
using RowReader = std::function<void(const RowSelection& rows, Range elements, void* destination)>;

struct Isa {
  std::string name;
  Index lanes = 0;
  bool has_bfloat16 = false;  // on this CPU, or by emulation
  Registry kernels;
  // Returns the floats per row of a packed matrix with `column_count` columns.
  Index (*count_packed_columns)(Index column_count) = nullptr;
  RowReader (*create_row_reader)(const ArrayView& array, Conversion conversion) = nullptr;
  // Both return the index of the first invalid value, or `count` if there is none. A float must be finite,
  // and in [0, 1] if `is_probability`. An integer must be in [0, limit) or equal `ignored_value`.
  Index (*find_invalid)(const float* values, Index count, bool is_probability) = nullptr;
  Index (*find_invalid_index)(const std::int32_t* values, Index count, Index limit,
                              Index ignored_value) = nullptr;
};

}  // namespace fastnn
