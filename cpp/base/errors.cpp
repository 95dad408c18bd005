#include "base/errors.h"

#include <array>
#include <cstdio>

namespace fastnn {

void append_to_message(std::string& message, std::string_view text) { message += text; }

void append_to_message(std::string& message, double value) {
  std::array<char, 32> digits{};
  // Nine significant digits identify any float32.
  message.append(digits.data(), std::snprintf(digits.data(), digits.size(), "%.9g", value));
}

void append_to_message(std::string& message, std::span<const std::int64_t> values) {
  message += '(';
  for (std::size_t index = 0; index < values.size(); ++index) {
    message += (index > 0 ? ", " : "") + std::to_string(values[index]);
  }
  message += values.size() == 1 ? ",)" : ")";
}

}  // namespace fastnn
