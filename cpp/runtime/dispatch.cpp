#include "runtime/dispatch.h"

#include <omp.h>
#include <pthread.h>

#include <cstdlib>

#include "runtime/openmp.h"

namespace fastnn {

// Each is defined in kernels/registry.cpp, if FASTNN_ISAS includes it.
namespace baseline {
Isa create_isa();
}
namespace avx2 {
Isa create_isa();
}
namespace avx512 {
Isa create_isa();
}

namespace {

struct IsaBuild {
  std::string name;
  Isa (*create_isa)() = nullptr;  // null if it is not built, or the CPU cannot run it
};

std::vector<IsaBuild> list_builds() {
  std::vector<IsaBuild> builds{{"baseline"}, {"avx2"}, {"avx512"}};
#ifdef FASTNN_HAS_baseline
  builds[0].create_isa = baseline::create_isa;
#endif
#ifdef FASTNN_HAS_avx2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    builds[1].create_isa = avx2::create_isa;
  }
#endif
#ifdef FASTNN_HAS_avx512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512cd")) {
    builds[2].create_isa = avx512::create_isa;
  }
#endif
  return builds;
}

Isa choose_isa() {
  const char* variable = std::getenv("FASTNN_ISA");  // NOLINT(concurrency-mt-unsafe): read once
  const std::vector<IsaBuild> builds = list_builds();
  const std::string max_isa_name = variable != nullptr && *variable != '\0' ? variable : builds.back().name;
  Isa (*create_widest_isa)() = nullptr;
  for (const IsaBuild& build : builds) {
    create_widest_isa = build.create_isa != nullptr ? build.create_isa : create_widest_isa;
    if (build.name == max_isa_name && create_widest_isa != nullptr) {
      return create_widest_isa();
    }
  }
  throw std::invalid_argument("FASTNN_ISA is '" + max_isa_name + "'; expected baseline, avx2 or avx512");
}

constexpr int max_thread_count = 1024;
const bool has_thread_variable = has_valid_thread_variable();  // read once, as OpenMP does
std::atomic<int> max_default_thread_count{max_thread_count};
std::atomic<int> fixed_thread_count{0};
std::atomic<bool> is_parallelism_forced{false};

// The threads of OpenMP's pool do not exist in a forked child, which would deadlock waiting for them.
std::atomic<bool> has_lost_pool{false};
#ifdef KMP_VERSION_MAJOR
// Clang's runtime reinitializes in the child, unless KMP_INIT_AT_FORK disables that. scikit-learn sets it.
void invalidate_pool_after_fork() {
  has_lost_pool =
      has_lost_pool || std::getenv("KMP_INIT_AT_FORK") != nullptr;  // NOLINT(concurrency-mt-unsafe)
}
const int fork_handler = pthread_atfork(nullptr, nullptr, invalidate_pool_after_fork);
#else
const int fork_handler = pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
#endif

int get_default_thread_count() {
  const int thread_count = std::min({omp_get_max_threads(), get_team_size_limit(), max_thread_count});
  return has_thread_variable
             ? thread_count
             : std::min({thread_count, count_usable_cores(), max_default_thread_count.load()});
}

}  // namespace

std::vector<std::string> list_supported_isas() {
  std::vector<std::string> names;
  for (const IsaBuild& build : list_builds()) {
    if (build.create_isa != nullptr) {
      names.push_back(build.name);
    }
  }
  return names;
}

const Isa& get_active_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

// Recent Intel cores take longer for the instruction than for the two FMAs that it replaces.
bool has_fast_bfloat16() {
#ifdef __x86_64__
  return get_active_isa().name == "avx512" && get_active_isa().has_bfloat16 && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

Threading get_threading() {
  const int fixed_count = has_lost_pool.load() ? 1 : fixed_thread_count.load();
  return {fixed_count > 0 ? fixed_count : get_default_thread_count(), is_parallelism_forced.load()};
}

int count_granted_threads() { return get_team_size(get_threading().thread_count); }

void set_threading(Threading threading) {
  if (threading.thread_count < 1 || threading.thread_count > max_thread_count) {
    throw_invalid_argument("the number of threads must be between 1 and ", max_thread_count, ", got ",
                           threading.thread_count);
  }
  fixed_thread_count.store(threading.thread_count);
  is_parallelism_forced.store(threading.force_parallel);
}

void limit_default_threads(int thread_count) { max_default_thread_count.store(std::max(thread_count, 1)); }

}  // namespace fastnn
