#include "runtime/workspace.h"

#include "runtime/sizes.h"
#include "runtime/step_executor.h"

namespace fastnn {
namespace {

// Returns how many bindings a workspace caches. Four serve a full batch, a smaller last batch and a few other
// sizes. More serve single sequences of many lengths, if they add no prepared weights and have few calls.
std::size_t get_binding_limit(std::size_t call_count, bool shares_weights) {
  constexpr std::size_t max_bound_calls = 8192;
  return shares_weights ? std::clamp<std::size_t>(max_bound_calls / (call_count + 1), 4, 64) : 4;
}

std::span<const Index> get_step_values(const RunRequest& run, std::size_t variable_index, Index step) {
  const std::span<const Index> values = run.variables[variable_index];
  if (values.size() == 1) {
    return values;
  }
  const Index count = std::ssize(values) / run.step_count;
  require(count > 0 && count * run.step_count == std::ssize(values), "'variables[", variable_index, "]' has ",
          values.size(), " values, expected 1 or a positive multiple of the step count ", run.step_count);
  return values.subspan(step * count, count);
}

std::vector<Size> copy_step_variables(const RunRequest& run, Index step) {
  std::vector<Size> variables;
  for (std::size_t index = 0; index < run.variables.size(); ++index) {
    const std::span<const Index> values = get_step_values(run, index, step);
    variables.emplace_back(values.begin(), values.end());
  }
  return variables;
}

bool has_step_variables(const Binding& binding, const RunRequest& run, Index step) {
  bool is_equal = binding.variables.size() == run.variables.size();
  for (std::size_t index = 0; is_equal && index < run.variables.size(); ++index) {
    is_equal = std::ranges::equal(binding.variables[index], get_step_values(run, index, step));
  }
  return is_equal;
}

// Counts the consecutive steps from `step` on that have the same sizes.
Index count_uniform_steps(const RunRequest& run, Index step) {
  Index step_count = run.step_count - step;
  for (const Size& values : run.variables) {
    if (values.size() > 1) {
      const Index count = std::ssize(values) / run.step_count;
      const auto first = values.begin() + step * count;
      step_count = std::min(step_count,
                            1 + (std::mismatch(first + count, values.end(), first).second - first) / count);
    }
  }
  return step_count;
}

// Short kernels cannot use many threads, and spend much of their time moving data between cores. Independent
// steps are then faster if each thread runs entire steps. Returns the thread count for that, or 1.
int choose_step_parallelism(const Binding& binding, const RunRequest& run, Index call_count) {
  constexpr double short_kernel_cycles = 5e4;  // of one thread's share of a kernel
  constexpr Index max_working_set = 1 << 20;   // floats, which each thread reads in every step
  if (run.step_count == 1 || !run.steps_are_independent || run.profile != nullptr ||
      count_uniform_steps(run, 0) < run.step_count - 1) {
    return 1;
  }
  const ResourceRequirements& requirements = binding.requirements;
  Call entire_run;
  entire_run.threading = binding.threading;
  const Index thread_count = std::min<Index>(
      entire_run.request_threads(requirements.cycles * static_cast<double>(run.step_count)), run.step_count);
  const bool is_short =
      requirements.cycles < short_kernel_cycles * static_cast<double>(thread_count * call_count) &&
      binding.arena_size + binding.cached_size <= max_working_set;
  const bool is_balanced = 4 * round_up(run.step_count, thread_count) <= 5 * run.step_count &&
                           thread_count >= requirements.thread_count;
  return binding.threading.force_parallel || (is_short && is_balanced) ? static_cast<int>(thread_count) : 1;
}

// Adds `step_count` steps of `binding` to the FLOP and thread counts of `run.profile`.
void record_requirements(const Binding& binding, const RunRequest& run, Index first_call, Index step_count) {
  const CallProfiler profiler(run.profile);
  const double fraction = static_cast<double>(step_count) / static_cast<double>(run.step_count);
  profiler.find_entry(CallProfiler::feed_index)->thread_count = binding.feed_requirements.thread_count;
  for (Index index = 0; index < std::ssize(binding.calls); ++index) {
    CallProfile* entry = profiler.find_entry(first_call + index);
    entry->flops += binding.calls[index].requirements().flops * fraction;
    entry->thread_count = binding.calls[index].requirements().thread_count;
  }
}

}  // namespace

Binding& Workspace::get_or_create_binding(const RunRequest& run, Index step, Threading threading) {
  const auto position = std::ranges::find_if(bindings_, [&](const Binding& binding) {
    return binding.threading == threading && has_step_variables(binding, run, step);
  });
  if (position != bindings_.end()) {
    bindings_.splice(bindings_.begin(), bindings_, position);
    return bindings_.front();
  }
  const std::vector<Size> variables = copy_step_variables(run, step);
  const std::vector<Size> sizes = evaluate_sizes(descriptor_.sizes, variables);
  const auto compatible = std::ranges::find_if(
      bindings_, [&](const Binding& binding) { return binding.weights->is_compatible(sizes, threading); });
  Binding& binding = bindings_.emplace_front(descriptor_, preparation_, variables, sizes, threading);
  binding.weights = compatible != bindings_.end()
                        ? compatible->weights
                        : std::make_shared<WeightPreparer>(descriptor_, preparation_, sizes, threading);
  const std::size_t limit = get_binding_limit(binding.calls.size(), compatible != bindings_.end());
  while (bindings_.size() > limit) {
    bindings_.pop_back();
  }
  return binding;
}

// Returns the cursor after `step` steps with the sizes of `binding`.
Workspace::Cursor Workspace::create_cursor(const Binding& binding, const RunRequest& run, Index step) const {
  Cursor cursor{.step = step, .feed_rows = {}, .result_offsets = std::vector<Index>(run.results.size())};
  for (std::size_t index = 0; index < run.feeds.size(); ++index) {
    const Tensor& tensor = binding.tensors[descriptor_.feeds[index]];
    const bool is_at_start = step == 0 || is_constant_feed(run.feeds[index], tensor);
    cursor.feed_rows.push_back(is_at_start ? 0 : checked_multiply(step, get_rows_per_step(tensor)));
  }
  for (const Index tensor_index : binding.result_tensors) {
    cursor.result_offsets.at(descriptor_.tensors[tensor_index].index) =
        checked_multiply(step, binding.tensors[tensor_index].size);
  }
  return cursor;
}

// Points every tensor at its memory, and validates the sizes of the caller's arrays.
void Workspace::assign_tensor_data(Binding& binding, const RunRequest& run, Index step_count,
                                   const Cursor& cursor) {
  arena_.reserve(binding.arena_size);
  binding.weights->pin_tensors(run);
  for (Index index = 0; index < std::ssize(binding.tensors); ++index) {
    Tensor& tensor = binding.tensors[index];
    const Index storage_index = descriptor_.tensors[index].index;
    switch (descriptor_.tensors[index].storage) {
      case Storage::arena:
        tensor.data = arena_.data() + binding.arena_offsets[index];
        break;
      case Storage::cached:
        tensor.data = preparation_.is_retained(index) ? binding.weights->get_tensor_data(index) : nullptr;
        break;
      case Storage::state:
        tensor.data = run.get_state_data(storage_index, tensor);
        break;
      case Storage::result: {
        const TypedSpan& result = run.results.at(storage_index);
        validate_dtype(result, "results", storage_index, tensor);
        const Index end = cursor.result_offsets[storage_index] + checked_multiply(tensor.size, step_count);
        const bool is_last = cursor.step + step_count == run.step_count;
        require(is_last ? end == result.size : end <= result.size, "'results[", storage_index, "]' has ",
                result.size, " elements, expected ", is_last ? "" : "at least ", end);
        tensor.data = static_cast<char*>(result.data) +
                      cursor.result_offsets[storage_index] * get_item_bytes(tensor.dtype);
      }
    }
  }
}

// Runs `step_count` steps that all have the sizes of `binding`.
void Workspace::run_uniform_steps(ThreadTeam& team, Binding& binding, const RunRequest& run, Index step_count,
                                  Cursor& cursor) {
  assign_tensor_data(binding, run, step_count, cursor);
  scratch_.assign_to_team(team, binding.requirements);
  if (run.profile != nullptr) {
    record_requirements(binding, run, descriptor_.preparation_call_count, step_count);
  }
  StepExecutor executor(*this, binding, run, step_count, cursor);
  Context context{
      .team = team, .shared = scratch_.shared_data(), .seed = run.seed, .callback = &run.callback};
  for (const Index end_step = cursor.step + step_count; cursor.step < end_step && !cursor.diverged;
       ++cursor.step) {
    executor.run_step(context);
    cursor.diverged = context.diverged.load(std::memory_order_relaxed);
  }
  for (const Index tensor_index : binding.result_tensors) {
    const Index result_index = descriptor_.tensors[tensor_index].index;
    const Tensor& tensor = binding.tensors[tensor_index];
    cursor.result_offsets[result_index] =
        (static_cast<char*>(tensor.data) - static_cast<char*>(run.results[result_index].data)) /
        get_item_bytes(tensor.dtype);
  }
}

void Workspace::run_steps_until(ThreadTeam& team, Threading threading, const RunRequest& run, Index end_step,
                                Cursor& cursor) {
  while (cursor.step < end_step && !cursor.diverged) {
    const Index step_count = std::min(count_uniform_steps(run, cursor.step), end_step - cursor.step);
    Binding& binding = get_or_create_binding(run, cursor.step, threading);
    run_uniform_steps(team, binding, run, step_count, cursor);
  }
}

// Runs entire steps on each of `thread_count` threads. All steps but the last have the sizes of `binding`.
void Workspace::run_steps_in_parallel(const Binding& binding, const RunRequest& run, int thread_count) {
  while (std::ssize(thread_workspaces_) < thread_count) {
    thread_workspaces_.push_back(std::make_unique<Workspace>(descriptor_, preparation_));
  }
  const Index chunk_size = ceil_div(run.step_count, Index{16} * thread_count);
  std::atomic<Index> next_step{0};
  const auto run_chunks = [&](Index workspace_index, ThreadTeam& serial_team) {
    Workspace& workspace = *thread_workspaces_[workspace_index];
    for (Index step = next_step.fetch_add(chunk_size); step < run.step_count;
         step = next_step.fetch_add(chunk_size)) {
      Cursor cursor = create_cursor(binding, run, step);
      workspace.run_steps_until(serial_team, {}, run, std::min(step + chunk_size, run.step_count), cursor);
    }
    workspace.unpin_weights();
  };
  const double cycles = binding.requirements.cycles * static_cast<double>(run.step_count);
  ThreadTeam::run_parallel_region(thread_count, cycles, [&](ThreadTeam& team) {
    team.parallel_for(thread_count, thread_count, [&](Index workspace_index, float*) {
      ThreadTeam::run_parallel_region(1, 0, std::bind_front(run_chunks, workspace_index));
    });
  });
}

void Workspace::unpin_weights() {
  for (const Binding& binding : bindings_) {
    binding.weights->unpin_tensors();
  }
}

RunResult Workspace::run(const RunRequest& run) {
  require(run.step_count > 0, "'step_count' is ", run.step_count, ", expected at least 1");
  require(run.feeds.size() == descriptor_.feeds.size(), "'feeds' has ", run.feeds.size(),
          " arrays, expected ", descriptor_.feeds.size());
  if (run.profile != nullptr) {
    run.profile->resize(descriptor_.calls.size() + 1);
  }
  const Threading threading = get_threading();  // inside the region, OpenMP would answer for a nested one
  Binding& binding = get_or_create_binding(run, 0, threading);
  binding.weights->pin_tensors(run);  // outside the region, so that packing can use all threads
  RunResult result{run.step_count, false};
  if (const int thread_count = choose_step_parallelism(binding, run, std::ssize(descriptor_.calls));
      thread_count > 1) {
    run_steps_in_parallel(binding, run, thread_count);
  } else {
    Cursor cursor = create_cursor(binding, run, 0);
    const double cycles = binding.requirements.cycles * static_cast<double>(run.step_count);
    const auto run_all_steps = [&](ThreadTeam& team) {
      run_uniform_steps(team, binding, run, count_uniform_steps(run, 0), cursor);
      run_steps_until(team, threading, run, run.step_count, cursor);
    };
    // A reference wrapper fits into std::function without an allocation.
    ThreadTeam::run_parallel_region(binding.requirements.thread_count, cycles, std::cref(run_all_steps));
    result = {cursor.step, cursor.diverged};
  }
  unpin_weights();
  return result;
}

}  // namespace fastnn
