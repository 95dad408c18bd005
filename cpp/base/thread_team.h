// The threads of one OpenMP parallel region, with work stealing.
//
// The steps of a run execute in one region. Its primary thread runs the serial code of the kernels and
// distributes their tasks. It waits for tasks to finish, never for threads to arrive, so a descheduled thread
// blocks no other, and serial kernels need no barrier.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <mutex>
#include <vector>

#include "base/index.h"

namespace fastnn {

// One call of `ThreadTeam::parallel_for`.
struct ParallelPhase {
  Index task_count;
  int thread_count;  // requested
  double seconds;
};

class ThreadTeam {
 public:
  // Calls `body` with a team of at most `thread_count` threads, each with denormals flushed to zero. `cycles`
  // estimates the work on a single core.
  static void run_parallel_region(int thread_count, double cycles,
                                  const std::function<void(ThreadTeam&)>& body);

  int size() const { return size_; }

  // From the next call of `parallel_for` on, thread i owns the memory at `scratch + i * stride`.
  void set_scratch(float* scratch, Index stride) {
    scratch_ = scratch;
    scratch_stride_ = stride;
  }

  // Calls task(index, scratch) for each index in [0, count), on up to `thread_count` threads. Each thread
  // starts on the same range of indices in every call, which keeps its data in its cache.
  template <class Task>
  void parallel_for(Index count, int thread_count, const Task& task) {
    if (thread_count <= 1 || count <= 1) {
      for (Index index = 0; index < count; ++index) {
        task(index, scratch_);
      }
      return;
    }
    const auto invoke = [](const void* closure, Index index, float* scratch) {
      (*static_cast<const Task*>(closure))(index, scratch);
    };
    run_job({.invoke = invoke, .closure = &task, .thread_count = thread_count}, count);
  }

  // If not null, receives an entry for each call of `parallel_for` that requests several threads.
  std::vector<ParallelPhase>* phase_log = nullptr;

 private:
  struct Job {
    void (*invoke)(const void* closure, Index index, float* scratch) = nullptr;
    const void* closure = nullptr;
    int thread_count = 0;
  };

  // Two cache lines, since adjacent lines are fetched in pairs.
  static constexpr std::size_t false_sharing_distance = 128;

  // A thread's unclaimed tasks: the first index in the low 32 bits, and the end index in the high 32 bits.
  struct alignas(false_sharing_distance) TaskQueue {
    std::atomic<std::uint64_t> tasks{0};
    Job job;
  };

  explicit ThreadTeam(int thread_count) : queues_(thread_count > 1 ? thread_count : 0) {}

  void run_job(Job job, Index count);
  void run_serially(const Job& job, Index count);
  void distribute_tasks(const Job& job, Index count);
  void run_worker_loop(int thread);
  void run_available_tasks(int thread);
  int drain_queue(int owner, int thread);

  std::vector<TaskQueue> queues_;
  float* scratch_ = nullptr;
  Index scratch_stride_ = 0;
  int size_ = 1;
  alignas(false_sharing_distance) std::atomic<Index> pending_task_count_{0};
  alignas(false_sharing_distance) std::atomic<bool> is_stopping_{false};
  std::mutex exception_mutex_;
  std::exception_ptr exception_;
};

}  // namespace fastnn
