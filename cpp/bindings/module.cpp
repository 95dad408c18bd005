// The extension module fastnn._native. python/fastnn/_native.pyi gives its signatures.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>

#include "bindings/callbacks.h"
#include "bindings/descriptors.h"
#include "bindings/identity_snapshot.h"
#include "bindings/result_arrays.h"
#include "bindings/session.h"
#include "bindings/step_session.h"
#include "runtime/dispatch.h"
#include "runtime/memory_poisoning.h"
#include "runtime/openmp.h"
#include "runtime/program.h"
#include "runtime/sizes.h"
#include "runtime/value_validation.h"

namespace fastnn {
namespace {

// A smaller array is scanned in less time than it takes to reacquire the GIL from a loader's thread.
constexpr py::ssize_t min_size_to_release_gil = 1 << 16;

// The identities and versions of `RunRequest`.
using WeightVersions = std::pair<std::vector<std::uint64_t>, std::vector<std::uint64_t>>;

py::list convert_profile(const std::vector<CallProfile>& profile) {
  py::list entries;
  for (const CallProfile& entry : profile) {
    py::list phases;
    for (const ParallelPhase& phase : entry.phases) {
      phases.append(py::make_tuple(phase.task_count, phase.thread_count, phase.seconds));
    }
    entries.append(py::make_tuple(entry.seconds, entry.flops, entry.thread_count, phases));
  }
  return entries;
}

py::tuple run_program(const Program& program, const std::vector<Size>& variables,
                      const std::vector<py::array>& states,
                      const std::vector<std::tuple<py::array, std::optional<py::array>, bool>>& feeds,
                      const std::vector<py::array>& results, Index step_count, bool steps_are_independent,
                      std::uint64_t seed, std::uint64_t first_step, const WeightVersions& weights,
                      bool should_profile, const py::object& callback) {
  std::vector<CallProfile> profile;
  RunRequest request;
  request.variables = variables;
  request.weight_identities = weights.first;
  request.weight_versions = weights.second;
  request.step_count = step_count;
  request.steps_are_independent = steps_are_independent;
  request.seed = seed;
  request.first_step = first_step;
  request.profile = should_profile ? &profile : nullptr;
  request.callback = create_callback(callback);
  for (const py::array& state : states) {
    request.states.push_back(get_typed_span(state, "states"));
  }
  for (const py::array& result : results) {
    request.results.push_back(get_typed_span(result, "results"));
  }
  for (const auto& [array, order, reads_residuals] : feeds) {
    request.feeds.push_back(
        {create_array_view(array), order.has_value(),
         order ? get_array_span<const Index>(*order, "order") : std::span<const Index>()});
    request.feeds.back().array.reads_residuals = reads_residuals;
  }
  const RunResult result = [&] {
    const py::gil_scoped_release released_gil;
    return program.run(request);
  }();
  return py::make_tuple(result.step_count, result.diverged, convert_profile(profile));
}

Index find_invalid_element(const py::array& array, Index limit, Index ignored_value) {
  const ArrayView view = create_array_view(array);
  std::optional<py::gil_scoped_release> released_gil;
  if (array.size() > min_size_to_release_gil) {
    released_gil.emplace();
  }
  return find_invalid(view, limit, ignored_value);
}

void bind_programs(py::module_& module) {
  py::class_<Program>(module, "Program").def(py::init(&create_program)).def("run", &run_program);
  py::class_<Session>(module, "Session")
      .def(py::init<py::object, Index, std::vector<Size>, std::vector<Session::ArraySource>,
                    Session::WeightStamps, std::vector<Session::FeedSource>,
                    std::vector<Session::ValueConstraint>, std::vector<Shape>, std::vector<Shape>>())
      .def("run", &Session::run, py::arg("snapshot"), py::arg("arguments"), py::arg("seed") = 0);
  py::class_<StepSession>(module, "StepSession")
      .def(py::init<py::object, std::vector<py::list>, py::iterator, std::vector<StepSession::RandomSource>,
                    std::vector<std::size_t>, py::object>())
      .def("set_coefficients", &StepSession::set_coefficients)
      .def("has_coefficients", &StepSession::has_coefficients)
      .def("get_used_row_count", &StepSession::get_used_row_count)
      .def("run", &StepSession::run);
  module.def("is_unchanged", &is_unchanged);
  module.def("wait_for_sessions", &wait_for_sessions);
  module.def("find_invalid", &find_invalid_element);
}

void bind_weight_cache(py::module_& module) {
  module.def("release_cached_weight",
             [](std::uint64_t identity) { WeightCache::get_instance().release_weight(identity); });
  module.def("get_weight_cache_bytes", &PreparedTensors::get_total_byte_count);
  module.def("get_weight_cache_computed_bytes",
             [] { return WeightCache::get_instance().computed_byte_count(); });
}

void bind_configuration(py::module_& module) {
  module.def("count_packed_columns", [](Index column_count) {
    require(column_count >= 1 && column_count <= max_size, "'column_count' is ", column_count,
            ", expected an integer in [1, 2**48]");
    return get_active_isa().count_packed_columns(column_count);
  });
  module.def("list_kernel_names", [] {
    std::vector<std::string> names;
    for (const auto& [name, factory] : get_active_isa().kernels) {
      names.push_back(name);
    }
    return names;
  });
  module.def("list_supported_isas", &list_supported_isas);
  module.def("get_thread_count", &count_granted_threads);
  module.def("get_bound_cores", &get_bound_cores);
  module.def("set_threading",
             [](int thread_count, bool force_parallel) { set_threading({thread_count, force_parallel}); });
  module.def("limit_default_threads", &limit_default_threads);
  module.def("limit_memory", &limit_memory);
  module.def("get_memory_limit", &get_memory_limit);
  module.def("require_memory", &require_memory);
  module.attr("max_tensor_size") = max_tensor_size;
  module.attr("is_sanitized") = is_sanitized;
  module.attr("isa") = get_active_isa().name;
  module.attr("has_bfloat16") = get_active_isa().has_bfloat16;
  module.attr("has_fast_bfloat16") = has_fast_bfloat16();
  module.attr("lanes") = get_active_isa().lanes;
}

}  // namespace
}  // namespace fastnn

PYBIND11_MODULE(_native, module) {
  fastnn::bind_descriptor_enums(module);
  fastnn::bind_programs(module);
  fastnn::bind_result_arrays(module);
  fastnn::bind_weight_cache(module);
  fastnn::bind_configuration(module);
}
