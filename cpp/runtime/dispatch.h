// Process-wide settings: the instruction set of the kernels, and the thread count.
#pragma once

#include "core/isa.h"

namespace fastnn {

// Returns the names of the builds that this CPU supports, slowest first.
std::vector<std::string> list_supported_isas();

// Returns the fastest supported build that is no wider than the environment variable FASTNN_ISA allows.
const Isa& get_active_isa();
// Returns true if GEMM is faster in bfloat16 than in float32.
bool has_fast_bfloat16();

// Returns the threading that kernels are partitioned for. Unless `set_threading` has fixed the count, it is
// OpenMP's for the calling thread, which follows OMP_NUM_THREADS, OpenMP's limits and threadpoolctl. Without
// a valid OMP_NUM_THREADS, it is capped by the currently usable cores and by `limit_default_threads`.
Threading get_threading();
// Returns how many of those threads OpenMP would grant to a region that starts now.
int count_granted_threads();
void set_threading(Threading threading);
void limit_default_threads(int thread_count);

}  // namespace fastnn
