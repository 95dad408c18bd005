// The arguments and the outcome of `Program::run`.
#pragma once

#include <chrono>
#include <span>

#include "core/isa.h"
#include "runtime/program_descriptor.h"

namespace fastnn {

// Each step reads as many rows of `array` as the feed's tensor has, through `order` if `is_ordered`. An
// unordered array with the rows of exactly one step is reused at every step.
struct Feed {
  ArrayView array;
  bool is_ordered = false;
  std::span<const Index> order;
};

// A contiguous array of the caller.
struct TypedSpan {
  void* data;
  Index size;
  DType dtype;
};

inline void validate_dtype(const TypedSpan& array, const char* list_name, Index index, const Tensor& tensor) {
  require(array.dtype == tensor.dtype, "'", list_name, "[", index, "]' has dtype ",
          get_dtype_name(array.dtype), ", expected ", get_dtype_name(tensor.dtype));
}

struct CallProfile {
  double seconds = 0;  // summed over all steps
  double flops = 0;    // mean of one step
  int thread_count = 1;
  std::vector<ParallelPhase> phases = {};  // of all steps
};

// With a stream, it determines the numbers that a random kernel draws.
struct RandomKey {
  std::uint64_t seed;
  std::uint64_t step;
};

struct RunRequest {
  // Each holds one value for all steps, or every step's values in order: its row count or sequence lengths.
  std::vector<Size> variables;
  std::vector<TypedSpan> states;
  std::vector<Feed> feeds;
  std::vector<TypedSpan> results;
  // For each state that a preparation call reads, in the order of `states`: an identity that no other live
  // state has, and a version that changes with the state's values.
  std::span<const std::uint64_t> weight_identities;
  std::span<const std::uint64_t> weight_versions;
  Index step_count = 1;
  bool steps_are_independent = false;  // no step reads what another writes
  std::uint64_t seed = 0;
  std::uint64_t first_step = 0;
  std::span<const RandomKey> call_keys;  // replace `seed` and `first_step` in the first calls of a step
  std::vector<CallProfile>* profile = nullptr;  // receives an entry for the feeds, then one for each call
  Callback callback;

  // Returns the data of `states[index]`. Throws std::invalid_argument unless it has the type and size of
  // `tensor`.
  void* get_state_data(Index index, const Tensor& tensor) const {
    const TypedSpan& state = states.at(index);
    validate_dtype(state, "states", index, tensor);
    require(state.size == tensor.size, "'states[", index, "]' has ", state.size, " elements, expected ",
            tensor.size);
    return state.data;
  }
};

struct RunResult {
  Index step_count;  // less than requested only if the last step diverged
  bool diverged;
};

// Records the time and the parallel phases of calls. Does nothing if `profile` is null.
class CallProfiler {
 public:
  // The call index under which the feeds are recorded.
  static constexpr Index feed_index = -1;

  explicit CallProfiler(std::vector<CallProfile>* profile) : profile_(profile) {
    if (profile_ != nullptr) {
      last_time_ = std::chrono::steady_clock::now();
    }
  }

  CallProfile* find_entry(Index call_index) const {
    return profile_ != nullptr ? &(*profile_)[call_index + 1] : nullptr;
  }

  void begin_call(ThreadTeam& team, Index call_index) const {
    team.phase_log = profile_ != nullptr ? &find_entry(call_index)->phases : nullptr;
  }

  // Charges the time since construction or the previous `end_call` to `call_index`.
  void end_call(Index call_index) {
    if (profile_ != nullptr) {
      const auto now = std::chrono::steady_clock::now();
      find_entry(call_index)->seconds += std::chrono::duration<double>(now - last_time_).count();
      last_time_ = now;
    }
  }

 private:
  std::vector<CallProfile>* profile_;
  std::chrono::steady_clock::time_point last_time_;
};

}  // namespace fastnn
