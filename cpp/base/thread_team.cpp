#include "base/thread_team.h"

#include <omp.h>

#include <chrono>
#include <thread>
#include <utility>

#include "base/denormals.h"
#include "base/errors.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace fastnn {
namespace {

#ifdef __x86_64__
void pause_cpu() { _mm_pause(); }
#else
void pause_cpu() { asm volatile("yield"); }
#endif

// Spins for some tens of microseconds, then yields the core between checks of `condition`.
template <class Condition>
void wait_until(const Condition& condition) {
  constexpr Index max_spin_count = 2000;
  for (Index spin_count = 0; !condition(); ++spin_count) {
    if (spin_count < max_spin_count) {
      pause_cpu();
    } else {
      std::this_thread::yield();
    }
  }
}

constexpr unsigned task_index_bits = 32;
constexpr Index get_first_task(std::uint64_t tasks) { return static_cast<std::uint32_t>(tasks); }
constexpr Index get_end_task(std::uint64_t tasks) { return static_cast<Index>(tasks >> task_index_bits); }
constexpr bool has_tasks(std::uint64_t tasks) { return get_first_task(tasks) < get_end_task(tasks); }

using Clock = std::chrono::steady_clock;

// A region ends only when all of its threads have arrived. If other processes occupy the cores, that takes a
// scheduler time slice, which is far longer than a short call's work. Short calls then run serially for a
// backoff period.
class OversubscriptionDetector {
 public:
  constexpr OversubscriptionDetector() noexcept = default;

  bool should_run_serially(Clock::time_point now, double cycles) const {
    return cycles < time_slice_cycles && now < backoff_deadline_.load(std::memory_order_relaxed);
  }

  void record_region(Clock::time_point now, Clock::duration work_duration, Clock::duration wait_duration) {
    if (wait_duration > std::max<Clock::duration>(work_duration, min_stall)) {
      backoff_deadline_.store(now + std::min<Clock::duration>(20 * wait_duration, max_backoff),
                              std::memory_order_relaxed);
    }
  }

 private:
  static constexpr double time_slice_cycles = 2e7;            // about one time slice
  static constexpr std::chrono::microseconds min_stall{500};  // longer than waking a thread takes
  static constexpr std::chrono::milliseconds max_backoff{200};

  std::atomic<Clock::time_point> backoff_deadline_{Clock::time_point{}};
};

constinit OversubscriptionDetector oversubscription_detector;

}  // namespace

void ThreadTeam::run_parallel_region(int thread_count, double cycles,
                                     const std::function<void(ThreadTeam&)>& body) {
  const Clock::time_point start_time = thread_count > 1 ? Clock::now() : Clock::time_point();
  ThreadTeam team(thread_count);
  if (thread_count <= 1 || oversubscription_detector.should_run_serially(start_time, cycles)) {
    const DenormalGuard denormal_guard(DenormalGuard::flush_to_zero);
    body(team);
    return;
  }
  std::exception_ptr exception;
  Clock::duration work_duration{};
#pragma omp parallel num_threads(thread_count) default(none) shared(team, body, exception, work_duration)
  {
    const DenormalGuard denormal_guard(DenormalGuard::flush_to_zero);
    if (omp_get_thread_num() == 0) {
      const Clock::time_point work_start_time = Clock::now();
      team.size_ = omp_get_num_threads();
      try {
        body(team);
      } catch (...) {
        exception = std::current_exception();
      }
      team.is_stopping_.store(true, std::memory_order_relaxed);
      work_duration = Clock::now() - work_start_time;
    } else {
      team.run_worker_loop(omp_get_thread_num());
    }
  }
  const Clock::time_point end_time = Clock::now();
  oversubscription_detector.record_region(end_time, work_duration, end_time - start_time - work_duration);
  if (exception) {
    std::rethrow_exception(exception);
  }
}

void ThreadTeam::run_job(Job job, Index count) {
  const Clock::time_point start_time = phase_log != nullptr ? Clock::now() : Clock::time_point();
  const int requested_count = job.thread_count;
  job.thread_count = static_cast<int>(std::min<Index>({count, requested_count, size_}));
  job.thread_count > 1 ? distribute_tasks(job, count) : run_serially(job, count);
  if (phase_log != nullptr) {
    phase_log->push_back(
        {count, requested_count, std::chrono::duration<double>(Clock::now() - start_time).count()});
  }
}

void ThreadTeam::run_serially(const Job& job, Index count) {
  for (Index index = 0; index < count; ++index) {
    job.invoke(job.closure, index, scratch_);
  }
}

void ThreadTeam::distribute_tasks(const Job& job, Index count) {
  if (count >= Index{1} << task_index_bits) {
    throw std::length_error(
        format_message("parallel_for: 'count' is ", count, ", expected fewer than 2**32 tasks"));
  }
  pending_task_count_.store(count, std::memory_order_relaxed);
  const Partition partition(count, job.thread_count);
  for (int thread = job.thread_count - 1; thread >= 0; --thread) {
    const Range tasks = partition[thread];
    queues_[thread].job = job;
    queues_[thread].tasks.store(
        static_cast<std::uint64_t>(tasks.end) << task_index_bits | static_cast<std::uint64_t>(tasks.begin),
        std::memory_order_release);
  }
  run_available_tasks(0);
  wait_until([&] { return pending_task_count_.load(std::memory_order_acquire) == 0; });
  if (exception_) {
    std::rethrow_exception(std::exchange(exception_, nullptr));
  }
}

void ThreadTeam::run_worker_loop(int thread) {
  const auto is_stopping = [&] { return is_stopping_.load(std::memory_order_relaxed); };
  while (!is_stopping()) {
    wait_until(
        [&] { return has_tasks(queues_[thread].tasks.load(std::memory_order_relaxed)) || is_stopping(); });
    run_available_tasks(thread);
  }
}

void ThreadTeam::run_available_tasks(int thread) {
  const int thread_count = drain_queue(thread, thread);
  for (int offset = 1; offset < thread_count; ++offset) {
    drain_queue((thread + offset) % thread_count, thread);
  }
}

// Runs the remaining tasks of the queue of `owner`, which claims them from the front while other threads
// steal from the back. The job stays valid only between claiming a task and reporting it as finished, so it
// is read only then. Returns the job's thread count, or 0 if no task was claimed.
int ThreadTeam::drain_queue(int owner, int thread) {
  TaskQueue& queue = queues_[owner];
  const bool is_owner = owner == thread;
  Index finished_count = 0;
  std::uint64_t tasks = queue.tasks.load(std::memory_order_relaxed);
  while (has_tasks(tasks)) {
    const std::uint64_t remaining_tasks =
        is_owner ? tasks + 1 : tasks - (std::uint64_t{1} << task_index_bits);
    if (!queue.tasks.compare_exchange_weak(tasks, remaining_tasks, std::memory_order_acquire)) {
      continue;
    }
    try {
      const Index task = is_owner ? get_first_task(tasks) : get_end_task(remaining_tasks);
      queue.job.invoke(queue.job.closure, task, scratch_ + thread * scratch_stride_);
    } catch (...) {
      const std::scoped_lock lock(exception_mutex_);
      exception_ = std::current_exception();
    }
    ++finished_count;
    tasks = remaining_tasks;
  }
  if (finished_count == 0) {
    return 0;
  }
  const int thread_count = queue.job.thread_count;
  pending_task_count_.fetch_sub(finished_count, std::memory_order_release);
  return thread_count;
}

}  // namespace fastnn
