#include "base/index.h"

#include "base/errors.h"

namespace fastnn {

void throw_size_overflow(Index left, Index right) {
  throw std::length_error(format_message("the tensor size ", left,
                                         right == 1 ? "" : format_message(" * ", right),
                                         " exceeds the limit of 2**48 elements"));
}

}  // namespace fastnn
