// A task grid in which each thread's last task is split into parts of decreasing size.
//
// Cores differ in speed when another hardware thread shares one of them. A thread that finishes early steals
// the small parts from the end of another's queue. Narrower blocks of B need no additional packing.
#pragma once

#include "gemm/gemm.h"

namespace fastnn::FASTNN_ISA {

struct GemmTask {
  Range rows;
  Range columns;
};

class TaperedGrid {
 public:
  // Leaves the tasks of `grid` whole if `thread_count` is 1, or if they are small.
  TaperedGrid(const TaskGrid& grid, Index depth, int thread_count)
      : grid_(grid), tasks_per_thread_(grid.task_count() / thread_count), task_count_(grid.task_count()) {
    const Index last_task = grid.task_count() - 1;  // the smallest
    const GemmShape shape{grid.get_row_range(last_task).size(), grid.get_column_range(last_task).size(),
                          depth};
    if (thread_count > 1 && task_count_ % thread_count == 0 && shape.column_count > 2 * panel_width &&
        estimate_gemm_cycles(shape) >= min_split_cycles) {
      extra_part_count_ = shape.row_count >= min_split_rows ? 3 : 2;
      task_count_ += extra_part_count_ * thread_count;
    }
  }

  Index task_count() const { return task_count_; }

  // The parts are half of the columns, a quarter, and the last quarter, which may be split by rows.
  GemmTask get_task(Index index) const {
    if (extra_part_count_ == 0) {
      return {grid_.get_row_range(index), grid_.get_column_range(index)};
    }
    const Index queue_size = tasks_per_thread_ + extra_part_count_;
    const Index part = index % queue_size - (tasks_per_thread_ - 1);
    const Index task =
        index / queue_size * tasks_per_thread_ + tasks_per_thread_ - 1 + std::min<Index>(part, 0);
    const Range rows = grid_.get_row_range(task);
    const Range columns = grid_.get_column_range(task);
    if (part < 0) {
      return {rows, columns};
    }
    const Partition quarters(columns.size(), 4, panel_width);
    const Range quarter = quarters[quarters.chunk_count() - (part < 2 ? 2 : 1)];
    const Range part_columns = part == 0 ? Range{0, quarter.begin} : quarter;
    const Range part_rows = part < 2 ? Range{0, rows.size()}
                                     : Partition(rows.size(), extra_part_count_ - 1, panel_rows)[part - 2];
    return {{rows.begin + part_rows.begin, rows.begin + part_rows.end},
            {columns.begin + part_columns.begin, columns.begin + part_columns.end}};
  }

 private:
  // About 30 microseconds, against one for stealing a task.
  static constexpr double min_split_cycles = 1e5;
  // Both halves pack the same block of B, which takes as long as about 16 rows.
  static constexpr Index min_split_rows = 16 * strip_rows;

  TaskGrid grid_;
  Index tasks_per_thread_;
  Index task_count_;
  Index extra_part_count_ = 0;
};

}  // namespace fastnn::FASTNN_ISA
