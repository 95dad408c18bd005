// Converts user arrays of any numeric dtype, byte order and strides to contiguous float32 or int32, and finds
// invalid values.
#include <bit>
#include <cmath>
#include <utility>

#include "kernels/registry.h"
#include "simd/vector.h"

namespace fastnn::FASTNN_ISA {
namespace {

struct Half {
  std::uint16_t bits;

  explicit operator float() const {
    const std::uint32_t magnitude = bits & 0x7FFFU;
    const auto widened = magnitude << 13U;
    auto value = std::bit_cast<float>(widened + (magnitude >= 0x7C00U ? 0x70000000U : 0x38000000U));
    if (magnitude < 0x400U) {
      value = static_cast<float>(magnitude) * 0x1p-24F;
    }
    return (bits & 0x8000U) != 0 ? -value : value;
  }
};

struct Boolean {
  std::uint8_t byte;

  explicit operator float() const { return byte != 0 ? 1.0F : 0.0F; }
};

// The conversions of one element. Each result has four bytes.
struct ToFloat {
  template <class Item>
  FASTNN_INLINE float operator()(Item value) const {
    return static_cast<float>(value);
  }
};

struct ToResidual {
  template <class Item>
  FASTNN_INLINE float operator()(Item value) const {
    // float64 would also round these
    if constexpr (std::is_integral_v<Item> && sizeof(Item) == 8) {
      const auto rounded = static_cast<double>(static_cast<float>(value));
      const Item low_bits = value & 0xFFFF;
      return static_cast<float>(static_cast<double>(value - low_bits) - rounded +
                                static_cast<double>(low_bits));
    } else if constexpr (sizeof(Item) >= 4) {
      return get_rounding_residual(static_cast<double>(value));
    } else {
      return 0;
    }
  }
};

template <bool IsExact>
struct ToInt32 {
  static constexpr std::int32_t min_value = std::numeric_limits<std::int32_t>::min();
  static constexpr std::int32_t max_value = std::numeric_limits<std::int32_t>::max();

  template <std::integral Item>
  FASTNN_INLINE std::int32_t operator()(Item value) const {
    if (std::cmp_greater(value, max_value)) {
      return max_value;
    }
    return std::cmp_less(value, min_value) ? min_value : static_cast<std::int32_t>(value);
  }

  template <class Item>
  FASTNN_INLINE std::int32_t operator()(Item item) const {
    // A float64 within float32's rounding error of a small integer, such as 0.1 * 3 * 10, is that integer.
    double value = static_cast<float>(item);  // NOLINT(misc-const-correctness): modified for a double
    if constexpr (std::is_same_v<Item, double>) {
      value = std::abs(value) < max_exact_float_integer ? value : item;
    }
    if (!(std::abs(value) < max_value)) {
      return value > 0 ? max_value : min_value;
    }
    const auto truncated = static_cast<std::int32_t>(value);
    if constexpr (IsExact) {
      return truncated == value ? truncated : min_value;
    }
    return truncated - (truncated > value ? 1 : 0);
  }

  // Converts floats in place, since compilers do not vectorize the function above. Returns false if one of
  // them needs that function.
  static bool try_convert_in_place(float* values, Index count) {
    Mask are_all_converted(true);
    for_each_vector(count, [&](Index index, auto access) FASTNN_INLINE_LAMBDA {
      const Vector value = access.load(values + index);
      const Vector floor = xsimd::floor(value);
      const Mask is_small = xsimd::abs(value) < Vector(static_cast<float>(max_exact_float_integer));
      are_all_converted = are_all_converted && (IsExact ? is_small && floor == value : is_small);
      access.store(values + index,
                   xsimd::bitwise_cast<float>(xsimd::to_int(xsimd::select(is_small, floor, Vector(0.0F)))));
    });
    return xsimd::all(are_all_converted);
  }
};

template <class Item, bool IsByteSwapped>
FASTNN_INLINE Item read_element(const char* source) {
  std::array<char, sizeof(Item)> bytes{};
  std::memcpy(bytes.data(), source, sizeof(Item));
  if constexpr (IsByteSwapped) {
    std::ranges::reverse(bytes);
  }
  Item item{};
  std::memcpy(&item, bytes.data(), sizeof(Item));
  return item;
}

constexpr Index converted_item_bytes = 4;
using ConvertFunction = void (*)(const char* source, Index stride, Index count, void* destination);

template <class Converter, class Item, bool IsByteSwapped>
void convert_elements(const char* __restrict source, Index stride, Index count,
                      void* __restrict destination) {
  if constexpr (std::is_floating_point_v<Item> && requires { Converter::try_convert_in_place; }) {
    if (count >= lanes) {
      convert_elements<ToFloat, Item, IsByteSwapped>(source, stride, count, destination);
      if (Converter::try_convert_in_place(static_cast<float*>(destination), count)) {
        return;
      }
    }
  }
  constexpr Index item_size = sizeof(Item);
  auto* const results = static_cast<std::invoke_result_t<Converter, Item>*>(destination);
  if (stride == item_size && !IsByteSwapped) {  // a constant stride lets the compiler vectorise
    for (Index index = 0; index < count; ++index) {
      results[index] = Converter()(read_element<Item, false>(source + index * item_size));
    }
    return;
  }
  for (Index index = 0; index < count; ++index) {
    results[index] = Converter()(read_element<Item, IsByteSwapped>(source + index * stride));
  }
}

template <class Converter, class... Items>
ConvertFunction find_converter_for_types(const ArrayView& array) {
  ConvertFunction function = nullptr;
  const auto match_type = [&]<class Item>(Item) {
    if (array.item_bytes == sizeof(Item)) {
      function =
          array.swapped ? convert_elements<Converter, Item, true> : convert_elements<Converter, Item, false>;
    }
  };
  (match_type(Items{}), ...);
  return function;
}

template <class Converter>
ConvertFunction find_converter(const ArrayView& array) {
  switch (array.kind) {
    case 'b':
      return find_converter_for_types<Converter, Boolean>(array);
    case 'i':
      return find_converter_for_types<Converter, std::int8_t, std::int16_t, std::int32_t, std::int64_t>(
          array);
    case 'u':
      return find_converter_for_types<Converter, std::uint8_t, std::uint16_t, std::uint32_t, std::uint64_t>(
          array);
    case 'f':
      return find_converter_for_types<Converter, Half, float, double>(array);
    default:
      return nullptr;
  }
}

ConvertFunction select_converter(const ArrayView& array, Conversion conversion) {
  if (conversion == Conversion::float32) {
    return array.reads_residuals ? find_converter<ToResidual>(array) : find_converter<ToFloat>(array);
  }
  require(!array.reads_residuals,
          "an entry of 'feeds' has reads_residuals=true and dtype int32, expected float32");
  return conversion == Conversion::int32 ? find_converter<ToInt32<false>>(array)
                                         : find_converter<ToInt32<true>>(array);
}

class ArrayReader {
 public:
  ArrayReader(const ArrayView& array, Conversion conversion)
      : convert_(select_converter(array, conversion)), data_(array.data) {
    require(convert_ != nullptr, "an array in 'feeds' has dtype kind '", std::string_view(&array.kind, 1),
            "' with ", array.item_bytes,
            " bytes per element, expected booleans, integers or floats of up to 64 bits");
    require(!array.shape.empty(), "an array in 'feeds' has shape (), expected at least one axis");
    rows_ = {array.shape[0], array.strides[0]};
    axes_.push_back({1, array.item_bytes});
    for (Index axis = std::ssize(array.shape) - 1; axis > 0; --axis) {
      const Axis next{array.shape[axis], array.strides[axis]};
      row_size_ *= next.size;
      if (axes_.back().size == 1) {
        axes_.back() = next;
      } else if (next.is_contiguous_with(axes_.back())) {
        axes_.back().size *= next.size;
      } else {
        axes_.push_back(next);
      }
    }
  }

  void operator()(const RowSelection& selection, Range values, void* destination) const {
    if (selection.order == nullptr && axes_.size() == 1 &&
        (row_size_ == 1 || rows_.is_contiguous_with(axes_[0]))) {
      const Index stride = row_size_ == 1 ? rows_.stride : axes_[0].stride;
      convert_(get_row(selection, 0) + values.begin * stride, stride, values.size(), destination);
      return;
    }
    for (Index index = values.begin / row_size_; index * row_size_ < values.end; ++index) {
      if (index + prefetch_distance < selection.count) {
        prefetch_row(get_row(selection, index + prefetch_distance));
      }
      const Index first = index * row_size_;
      const Range part{std::max(values.begin, first) - first, std::min(values.end - first, row_size_)};
      read_row(get_row(selection, index), part,
               advance_elements(destination, first + part.begin - values.begin));
    }
  }

 private:
  struct Axis {
    Index size;
    Index stride;

    bool is_contiguous_with(Axis inner) const { return size == 1 || stride == inner.size * inner.stride; }
  };

  // Shuffled rows miss the cache, and the hardware prefetcher cannot predict the next row's address.
  static constexpr Index prefetch_distance = 6;
  static constexpr Index max_prefetch_bytes = 512;

  static void* advance_elements(void* destination, Index count) {
    return static_cast<char*>(destination) + count * converted_item_bytes;
  }

  void prefetch_row(const char* start) const {
    const Index byte_count = std::min(axes_[0].size * axes_[0].stride, max_prefetch_bytes);
    for (Index byte = 0; byte < byte_count; byte += 64) {
      __builtin_prefetch(start + byte);
    }
  }

  const char* get_row(const RowSelection& selection, Index index) const {
    const Index row_index = selection.order != nullptr ? selection.order[index] : selection.first + index;
    if (row_index < 0 || row_index >= rows_.size) {
      throw_invalid_argument("row index ", row_index, " is out of range, expected an integer in [0, ",
                             rows_.size, ")");
    }
    return data_ + row_index * rows_.stride;
  }

  void read_row(const char* start, Range values, void* destination) const {
    const Axis inner = axes_[0];
    if (axes_.size() == 1) {
      convert_(start + values.begin * inner.stride, inner.stride, values.size(), destination);
      return;
    }
    for (Index value = values.begin; value < values.end;) {
      const char* source = start;
      Index remainder = value;
      for (const Axis axis : axes_) {
        source += remainder % axis.size * axis.stride;
        remainder /= axis.size;
      }
      const Index count = std::min(inner.size - value % inner.size, values.end - value);
      convert_(source, inner.stride, count, advance_elements(destination, value - values.begin));
      value += count;
    }
  }

  ConvertFunction convert_;
  const char* data_;
  Axis rows_{};
  Index row_size_ = 1;
  std::vector<Axis> axes_;  // of a row, innermost first, with contiguous axes merged
};

}  // namespace

RowReader create_row_reader(const ArrayView& array, Conversion conversion) {
  return ArrayReader(array, conversion);
}

Index find_invalid_index(const std::int32_t* values, Index count, Index limit, Index ignored_value) {
  // A saturated value is never valid.
  constexpr Index max_value = ToInt32<true>::max_value;
  const auto end = static_cast<std::uint32_t>(std::min(limit, max_value));
  const auto ignored = static_cast<std::int32_t>(
      ignored_value > -max_value - 1 && ignored_value < max_value ? ignored_value : 0);
  const auto is_invalid = [=](std::int32_t value) {
    const auto wrapped = static_cast<std::uint32_t>(value);  // a negative value exceeds every limit
    return wrapped >= end && value != ignored;
  };
  std::uint32_t invalid_count = 0;  // unlike a search, counting vectorizes
  for (Index index = 0; index < count; ++index) {
    invalid_count += is_invalid(values[index]) ? 1 : 0;
  }
  return invalid_count == 0 ? count : std::find_if(values, values + count, is_invalid) - values;
}

Index find_invalid(const float* values, Index count, bool is_probability) {
  const auto is_valid = [is_probability](Vector value) {
    if (is_probability) {  // with a tolerance for rounding in the user's scaling
      return value >= Vector(-1e-6F) && value <= Vector(1 + 1e-6F);
    }
    return xsimd::abs(value) < Vector(infinity);
  };
  Mask all_valid(true);
  for_each_vector(count, [&](Index index, auto access) {
    all_valid = all_valid && is_valid(access.load(values + index));
  });
  if (xsimd::all(all_valid)) {
    return count;
  }
  return std::find_if(values, values + count,
                      [&](float value) { return !xsimd::all(is_valid(Vector(value))); }) -
         values;
}

}  // namespace fastnn::FASTNN_ISA
