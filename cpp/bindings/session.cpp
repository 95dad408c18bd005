#include "bindings/session.h"

#include <pthread.h>

#include <chrono>
#include <thread>

#include "bindings/identity_snapshot.h"
#include "bindings/result_arrays.h"
#include "runtime/value_validation.h"

namespace fastnn {
namespace {

std::atomic<int> active_run_count{0};
const int session_fork_handler = pthread_atfork(nullptr, nullptr, [] { active_run_count = 0; });

struct ActiveRunGuard {
  ActiveRunGuard() { ++active_run_count; }
  ~ActiveRunGuard() { --active_run_count; }
  ActiveRunGuard(const ActiveRunGuard&) = delete;
  ActiveRunGuard& operator=(const ActiveRunGuard&) = delete;
};

bool has_supported_dtype(const ArrayView& view) {
  return std::string_view("biuf").find(view.kind) != std::string_view::npos && view.item_bytes <= 8;
}

ArrayView get_source_view(const Session::ArraySource& source, const std::vector<ArrayView>& argument_views) {
  const Index* argument_index = std::get_if<Index>(&source);
  return argument_index != nullptr ? argument_views.at(*argument_index)
                                   : create_array_view(std::get<py::array>(source));
}

}  // namespace

void wait_for_sessions() {
  if (active_run_count > 0) {
    const py::gil_scoped_release released_gil;
    while (active_run_count > 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
}

bool has_running_sessions() { return active_run_count > 0; }

Session::Session(const py::object& program, Index step_count, std::vector<Size> variables,
                 std::vector<ArraySource> states, WeightStamps weights, std::vector<FeedSource> feeds,
                 std::vector<ValueConstraint> constraints, std::vector<Shape> argument_shapes,
                 std::vector<Shape> result_shapes)
    : program_owner_(program),
      program_(program.cast<const Program&>()),
      states_(std::move(states)),
      weights_(std::move(weights)),
      feeds_(std::move(feeds)),
      constraints_(std::move(constraints)),
      argument_shapes_(std::move(argument_shapes)),
      result_shapes_(std::move(result_shapes)) {
  base_request_.step_count = step_count;
  base_request_.variables = std::move(variables);
  base_request_.steps_are_independent = true;
  base_request_.weight_identities = weights_.first;
  for (const ArraySource& state : states_) {
    const py::array* array = std::get_if<py::array>(&state);
    base_request_.states.push_back(array != nullptr ? get_typed_span(*array, "states") : TypedSpan{});
  }
}

bool Session::try_view_arguments(const py::tuple& arguments, std::vector<ArrayView>& views) const {
  if (arguments.size() != argument_shapes_.size()) {
    return false;
  }
  for (const py::handle argument : arguments) {
    if (!py::type::handle_of(argument).is(ndarray_type_)) {
      return false;
    }
    const Shape& expected_shape = argument_shapes_[views.size()];
    const ArrayView& view =
        views.emplace_back(create_array_view(py::reinterpret_borrow<py::array>(argument)));
    if (view.shape != expected_shape || !has_supported_dtype(view)) {
      return false;
    }
  }
  return std::ranges::all_of(constraints_, [&](const ValueConstraint& constraint) {
    const auto& [source, limit, ignored_value] = constraint;
    return find_invalid(get_source_view(source, views), limit, ignored_value) < 0;
  });
}

Session::PreparedRun Session::prepare_run(const py::tuple& arguments,
                                          const std::vector<ArrayView>& views) const {
  PreparedRun run{
      .request = base_request_, .weight_versions = {}, .results = py::tuple(result_shapes_.size())};
  RunRequest& request = run.request;
  run.weight_versions.reserve(weights_.second.size());
  for (const py::list& stamp : weights_.second) {
    run.weight_versions.push_back(stamp[0].cast<std::uint64_t>());
  }
  request.weight_versions = run.weight_versions;  // moving the vector preserves its address
  for (std::size_t index = 0; index < states_.size(); ++index) {
    if (const Index* argument_index = std::get_if<Index>(&states_[index])) {
      request.states[index] = get_typed_span(arguments[*argument_index].cast<py::array>(), "arguments");
    }
  }
  request.feeds.reserve(feeds_.size());
  for (const auto& [source, reads_residuals] : feeds_) {
    request.feeds.push_back({get_source_view(source, views), false, {}});
    request.feeds.back().array.reads_residuals = reads_residuals;
  }
  for (const Shape& shape : result_shapes_) {
    py::array_t<float> array = allocate_result_array(shape);
    run.results[request.results.size()] = array;
    request.results.push_back({array.mutable_data(), array.size(), DType::float32});
  }
  return run;
}

py::object Session::run(const py::tuple& snapshot, const py::tuple& arguments, std::uint64_t seed) const {
  // Precedes the snapshot check, so that a thread that invalidates the snapshot later waits for this run.
  const ActiveRunGuard active_run;
  std::vector<ArrayView> views;
  if (!is_unchanged(snapshot) || !try_view_arguments(arguments, views)) {
    return py::none();
  }
  PreparedRun run = prepare_run(arguments, views);
  run.request.seed = seed;
  {
    const py::gil_scoped_release released_gil;
    program_.run(run.request);
  }
  return run.results;
}

}  // namespace fastnn
