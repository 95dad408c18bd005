#include "runtime/value_validation.h"

#include <array>

#include "runtime/dispatch.h"

namespace fastnn {
namespace {

// `find_in_block(values, count)` returns the offset of the first invalid value, or `count`.
template <class Element, class Finder>
Index scan_array(const ArrayView& array, Conversion conversion, const Finder& find_in_block) {
  constexpr Index block_size = 2048;  // the converted values stay in L1
  constexpr double cycles_per_element = 0.1;
  const RowReader read_rows = get_active_isa().create_row_reader(array, conversion);
  const Index size = count_elements(array.shape);
  Call call;
  call.threading = get_threading();
  const ParallelRange tasks = call.create_parallel_range(size, cycles_per_element, block_size);
  std::vector<Index> invalid_indices(tasks.partition.chunk_count(), size);  // the first of each chunk
  ThreadTeam::run_parallel_region(tasks.thread_count, call.requirements.cycles, [&](ThreadTeam& team) {
    team.parallel_for(tasks.partition.chunk_count(), tasks.thread_count, [&](Index chunk, float*) {
      std::array<Element, block_size> values;
      const Range range = tasks.partition[chunk];
      for (Index begin = range.begin; begin < range.end && invalid_indices[chunk] == size;
           begin += block_size) {
        const Index count = std::min(block_size, range.end - begin);
        read_rows({nullptr, 0, array.shape[0]}, {begin, begin + count}, values.data());
        if (const Index offset = find_in_block(values.data(), count); offset < count) {
          invalid_indices[chunk] = begin + offset;
        }
      }
    });
  });
  const Index first_invalid = std::ranges::min(invalid_indices);
  return first_invalid < size ? first_invalid : -1;
}

}  // namespace

Index find_invalid(const ArrayView& array, Index limit, Index ignored_value) {
  const Isa& isa = get_active_isa();
  if (limit > 0) {
    return scan_array<std::int32_t>(array, Conversion::exact_int32,
                                    [&](const std::int32_t* values, Index count) {
                                      return isa.find_invalid_index(values, count, limit, ignored_value);
                                    });
  }
  return scan_array<float>(array, Conversion::float32, [&](const float* values, Index count) {
    return isa.find_invalid(values, count, limit < 0);
  });
}

}  // namespace fastnn
