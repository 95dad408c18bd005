// Repeats a compiled step: a Session whose Program may update parameters, and the state that advances with
// it.
#pragma once

#include <optional>

#include "bindings/session.h"

namespace fastnn {

class StepSession {
 public:
  // A seed, and an iterator over step numbers. Without them, each run draws a seed from the system.
  using RandomSource = std::optional<std::pair<std::uint64_t, py::iterator>>;
  // A dict, the key of an integer in it, and the amount that each run adds, as to an optimizer's step count.
  using Counter = std::tuple<py::dict, py::object, Index>;

  // Each run gives the lists in `written_stamps` the next of `versions`. `random_source_indices` has an index
  // into `random_sources` for each call of a step, or is empty. `callback` is None if no call runs Python.
  StepSession(const py::object& session, std::vector<py::list> written_stamps, py::iterator versions,
              std::vector<RandomSource> random_sources, std::vector<std::size_t> random_source_indices,
              py::object callback);

  // The next runs each append one row of every table to their arguments, and advance `counters`. The rows are
  // valid while the `settings` snapshot is unchanged, and nothing else changes a counter.
  void set_coefficients(std::vector<py::array> tables, Index row_count, std::vector<Counter> counters,
                        py::tuple settings);
  bool has_coefficients() const;
  Index get_used_row_count() const { return row_; }

  // Returns a tuple of results, and whether an update has diverged. Returns None, and changes nothing, where
  // `Session::run` does, or if `has_coefficients` is false.
  //
  // Unless the caller has locked the parameters, the run holds the GIL in place of that lock. It then also
  // returns None if other threads would wait too long, or if a Session is running.
  py::object run(const py::tuple& snapshot, const py::tuple& arguments, bool is_locked);

 private:
  std::vector<RandomKey> draw_random_keys() const;
  void mark_written() const;
  void advance_counters();

  py::object session_owner_;
  const Session& session_;
  std::vector<py::list> written_stamps_;
  py::iterator versions_;
  std::vector<RandomSource> random_sources_;
  std::vector<std::size_t> random_source_indices_;
  py::object callback_;
  bool is_short_ = false;  // whether the last run was short enough to hold the GIL

  std::vector<py::array> tables_;
  Index row_count_ = 0;
  Index row_ = 0;
  std::vector<Counter> counters_;
  std::vector<Index> expected_counts_;
  py::tuple settings_;
};

}  // namespace fastnn
