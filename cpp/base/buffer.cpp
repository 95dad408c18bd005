#include "base/buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "base/errors.h"

namespace fastnn {
namespace {

constexpr Index huge_page_bytes = Index{2} << 20;
constexpr Index cache_line_bytes = cache_line_floats * Index{sizeof(float)};

std::atomic<Index> max_byte_count{Index{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE)};

std::string format_megabytes(Index byte_count) {
  return std::to_string(ceil_div(byte_count, 1000000)) + " MB";
}

}  // namespace

void limit_memory(Index byte_count) { max_byte_count = std::min(byte_count, max_byte_count.load()); }

Index get_memory_limit() { return max_byte_count; }

void require_memory(Index float_count, const std::string& purpose) {
  if (const Index byte_count = validate_size(float_count) * Index{sizeof(float)};
      byte_count > max_byte_count) {
    throw OutOfMemory(format_message(purpose, " would take ", format_megabytes(byte_count),
                                     ", but the memory limit of this process is ",
                                     format_megabytes(max_byte_count)));
  }
}

void Buffer::reserve(Index float_count, Padding padding) {
  if (data_ && float_count <= capacity_) {
    return;
  }
  require_memory(float_count, "the working memory of a step");
  // Batches of ragged sequences exceed the largest earlier one repeatedly, and each allocation faults in
  // every page again. The headroom is not resident until it is used.
  const Index headroom_capacity = capacity() + capacity() / 4;
  data_.reset();
  const Index min_bytes =
      round_up(std::max({float_count, headroom_capacity, Index{1}}) * Index{sizeof(float)}, cache_line_bytes);
  const Index padded_bytes = round_up(min_bytes, huge_page_bytes);
  const bool is_padded =
      padding == Padding::limited ? 3 * padded_bytes <= 4 * min_bytes : min_bytes >= huge_page_bytes / 2;
  const Index byte_count = is_padded ? padded_bytes : min_bytes;
  const bool uses_huge_pages = byte_count >= huge_page_bytes;
  void* data = nullptr;
  if (posix_memalign(&data, uses_huge_pages ? huge_page_bytes : cache_line_bytes, byte_count) != 0) {
    throw OutOfMemory(format_message("failed to allocate ", format_megabytes(byte_count),
                                     " for a step: use a smaller batch"));
  }
  data_.reset(static_cast<float*>(data));
#ifdef MADV_HUGEPAGE
  if (uses_huge_pages) {
    madvise(data, byte_count, MADV_HUGEPAGE);  // strided access would otherwise miss the TLB
  }
#endif
  capacity_ = byte_count / Index{sizeof(float)};
}

}  // namespace fastnn
