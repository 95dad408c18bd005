// Arithmetic on denormals is up to a hundred times slower, and optimizer moments decay into them.
#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace fastnn {

// Sets how the calling thread treats denormals, and restores the previous mode at the end of the scope.
class DenormalGuard {
 public:
  enum Mode : std::uint8_t { preserve, flush_to_zero };

  explicit DenormalGuard(Mode mode) {
    write_control_register(mode == flush_to_zero ? saved_flags_ | flush_flags : saved_flags_ & ~flush_flags);
  }
  ~DenormalGuard() { write_control_register(saved_flags_); }
  DenormalGuard(const DenormalGuard&) = delete;
  DenormalGuard& operator=(const DenormalGuard&) = delete;

 private:
#ifdef __x86_64__
  static constexpr std::uint64_t flush_flags = 0x8040;  // MXCSR: flush to zero, denormals are zero
  static std::uint64_t read_control_register() { return _mm_getcsr(); }
  static void write_control_register(std::uint64_t flags) { _mm_setcsr(static_cast<unsigned>(flags)); }
#else
  static constexpr std::uint64_t flush_flags = 1U << 24U;  // FPCR: flush to zero
  static std::uint64_t read_control_register() {
    std::uint64_t flags = 0;
    asm volatile("mrs %0, fpcr" : "=r"(flags));
    return flags;
  }
  static void write_control_register(std::uint64_t flags) { asm volatile("msr fpcr, %0" : : "r"(flags)); }
#endif

  std::uint64_t saved_flags_ = read_control_register();
};

}  // namespace fastnn
