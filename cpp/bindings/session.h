// A run of a Program on arrays of fixed shapes, with all other arguments converted in advance.
#pragma once

#include <pybind11/stl.h>

#include "bindings/arrays.h"
#include "runtime/program.h"

namespace fastnn {

// Blocks until no other thread is inside `Session::run`.
void wait_for_sessions();

bool has_running_sessions();

// Validates arguments, allocates results and runs the Program, without executing any Python code.
class Session {
 public:
  // A fixed array, or the index of an argument.
  using ArraySource = std::variant<py::array, Index>;
  // The array of a feed, and `ArrayView::reads_residuals`.
  using FeedSource = std::pair<ArraySource, bool>;
  // An array, and the `limit` and `ignored_value` of `find_invalid`.
  using ValueConstraint = std::tuple<ArraySource, Index, Index>;
  // The `weight_identities` of `RunRequest`, and for each the list whose only item is its current version.
  using WeightStamps = std::pair<std::vector<std::uint64_t>, std::vector<py::list>>;

  Session(const py::object& program, Index step_count, std::vector<Size> variables,
          std::vector<ArraySource> states, WeightStamps weights, std::vector<FeedSource> feeds,
          std::vector<ValueConstraint> constraints, std::vector<Shape> argument_shapes,
          std::vector<Shape> result_shapes);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  // Runs a Program that changes no parameter, and returns a tuple of results. Returns None if `snapshot` has
  // changed, or if an argument has another type or shape or violates a constraint: the caller's slow path
  // then retraces or reports the error.
  py::object run(const py::tuple& snapshot, const py::tuple& arguments, std::uint64_t seed) const;

 private:
  friend class StepSession;

  // A request, and the memory that it refers to.
  struct PreparedRun {
    RunRequest request;
    std::vector<std::uint64_t> weight_versions;
    py::tuple results;
  };

  bool try_view_arguments(const py::tuple& arguments, std::vector<ArrayView>& views) const;
  PreparedRun prepare_run(const py::tuple& arguments, const std::vector<ArrayView>& views) const;

  py::object program_owner_;
  const Program& program_;
  std::vector<ArraySource> states_;
  WeightStamps weights_;
  std::vector<FeedSource> feeds_;
  std::vector<ValueConstraint> constraints_;
  std::vector<Shape> argument_shapes_;
  std::vector<Shape> result_shapes_;
  py::object ndarray_type_ = py::module_::import("numpy").attr("ndarray");
  RunRequest base_request_;  // without feeds, results, seed, versions and the states that are arguments
};

}  // namespace fastnn
