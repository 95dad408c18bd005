// Queries the OpenMP settings that apply to a parallel region of the calling thread.
#pragma once

#include <set>

namespace fastnn {

// Returns true if OMP_NUM_THREADS is a list of positive integers. OpenMP ignores any other value.
bool has_valid_thread_variable() noexcept;

// Returns the maximum team size that OMP_THREAD_LIMIT and OMP_MAX_ACTIVE_LEVELS allow.
int get_team_size_limit();

// Returns the team size of a region that requests `requested_count` threads. Under OMP_DYNAMIC it varies with
// the system load.
int get_team_size(int requested_count);

// Returns the cores that OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY bind the threads to, or an empty set
// if they are unbound.
const std::set<int>& get_bound_cores();

// Counts the bound cores or, if the threads are unbound, the cores in the calling thread's affinity mask.
int count_usable_cores();

}  // namespace fastnn
