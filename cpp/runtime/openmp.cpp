#include "runtime/openmp.h"

#include <omp.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace fastnn {
namespace {

// omp_proc_bind_primary, which runtimes before OpenMP 5.1 name omp_proc_bind_master.
constexpr int bind_to_primary = 2;

std::set<int> query_bound_cores() {
  std::set<int> cores;
  const omp_proc_bind_t policy = omp_get_proc_bind();
  if (policy == omp_proc_bind_false) {
    return cores;
  }
  // The primary thread is bound to the first place.
  const int place_count =
      std::min(omp_get_num_places(), policy == bind_to_primary ? 1 : omp_get_num_places());
  for (int place = 0; place < place_count; ++place) {
    std::vector<int> place_cores(omp_get_place_num_procs(place));
    omp_get_place_proc_ids(place, place_cores.data());
    cores.insert(place_cores.begin(), place_cores.end());
  }
  return cores;
}

// Initialized at load time, so that no fork can interrupt the initialization.
const std::set<int> bound_cores = query_bound_cores();  // NOLINT(bugprone-throwing-static-initialization)

}  // namespace

bool has_valid_thread_variable() noexcept {
  const char* value = std::getenv("OMP_NUM_THREADS");  // NOLINT(concurrency-mt-unsafe): called at load time
  while (value != nullptr) {
    char* end = nullptr;
    if (std::strtol(value, &end, 10) < 1) {
      return false;
    }
    end += std::strspn(end, " \t\n\v\f\r");
    if (*end != ',') {
      return *end == '\0';
    }
    value = end + 1;
  }
  return false;
}

int get_team_size_limit() {
  return omp_get_active_level() < omp_get_max_active_levels() ? omp_get_thread_limit() : 1;
}

int get_team_size(int requested_count) {
  int team_size = std::min(requested_count, get_team_size_limit());
  if (team_size > 1 && omp_get_dynamic() != 0) {
#pragma omp parallel num_threads(requested_count) default(none) shared(team_size)
    if (omp_get_thread_num() == 0) {
      team_size = omp_get_num_threads();
    }
  }
  return team_size;
}

const std::set<int>& get_bound_cores() { return bound_cores; }

int count_usable_cores() {
  return bound_cores.empty() ? omp_get_num_procs()
                             : std::min(static_cast<int>(bound_cores.size()), omp_get_num_procs());
}

}  // namespace fastnn
