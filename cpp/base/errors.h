// Error messages that are formatted only when a check fails.
#pragma once

#include <concepts>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

namespace fastnn {

void append_to_message(std::string& message, std::string_view text);
void append_to_message(std::string& message, double value);
// Formats `values` as a tuple, such as "(2, 3)".
void append_to_message(std::string& message, std::span<const std::int64_t> values);

template <std::integral Integer>
void append_to_message(std::string& message, Integer value) {
  message += std::to_string(value);
}

// Concatenates strings, numbers and shapes.
template <class... Parts>
std::string format_message(const Parts&... parts) {
  std::string message;
  (append_to_message(message, parts), ...);
  return message;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void throw_invalid_argument(const Parts&... parts) {
  throw std::invalid_argument(format_message(parts...));
}

// Throws std::invalid_argument with the concatenation of `parts` unless `condition` holds.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) {
    throw_invalid_argument(parts...);
  }
}

}  // namespace fastnn
