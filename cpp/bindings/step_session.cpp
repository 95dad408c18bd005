#include "bindings/step_session.h"

#include <chrono>
#include <random>

#include "bindings/callbacks.h"
#include "bindings/identity_snapshot.h"

namespace fastnn {
namespace {

// Python's default switch interval, for which any thread may hold the GIL.
constexpr std::chrono::milliseconds max_gil_hold_time{5};

py::object advance_iterator(const py::iterator& iterator) {
  auto item = py::reinterpret_steal<py::object>(PyIter_Next(iterator.ptr()));
  if (PyErr_Occurred() != nullptr) {
    throw py::error_already_set();
  }
  require(static_cast<bool>(item), "an iterator of a step session is exhausted, expected an endless one");
  return item;
}

// An absent key counts as zero.
Index read_counter(const StepSession::Counter& counter) {
  PyObject* value = PyDict_GetItemWithError(std::get<py::dict>(counter).ptr(), std::get<1>(counter).ptr());
  if (PyErr_Occurred() != nullptr) {
    throw py::error_already_set();
  }
  return value != nullptr ? py::handle(value).cast<Index>() : 0;
}

}  // namespace

StepSession::StepSession(const py::object& session, std::vector<py::list> written_stamps,
                         py::iterator versions, std::vector<RandomSource> random_sources,
                         std::vector<std::size_t> random_source_indices, py::object callback)
    : session_owner_(session),
      session_(session.cast<const Session&>()),
      written_stamps_(std::move(written_stamps)),
      versions_(std::move(versions)),
      random_sources_(std::move(random_sources)),
      random_source_indices_(std::move(random_source_indices)),
      callback_(std::move(callback)) {
  for (const std::size_t index : random_source_indices_) {
    require(index < random_sources_.size(), "'random_source_indices' contains ", index,
            ", expected an index below ", random_sources_.size());
  }
}

void StepSession::set_coefficients(std::vector<py::array> tables, Index row_count,
                                   std::vector<Counter> counters, py::tuple settings) {
  for (const py::array& table : tables) {
    require(table.ndim() == 2 && table.shape(0) == row_count, "'tables' has an array of shape ",
            create_array_view(table).shape, ", expected a matrix of ", row_count, " rows");
  }
  std::vector<Index> counts;
  std::ranges::transform(counters, std::back_inserter(counts), read_counter);
  tables_ = std::move(tables);
  row_count_ = row_count;
  row_ = 0;
  counters_ = std::move(counters);
  expected_counts_ = std::move(counts);
  settings_ = std::move(settings);
}

bool StepSession::has_coefficients() const {
  return (row_ < row_count_ || tables_.empty()) && is_unchanged(settings_) &&
         std::ranges::equal(counters_, expected_counts_, {}, read_counter);
}

// Every source advances, even if no call uses it, as the sequence of an eager function does.
std::vector<RandomKey> StepSession::draw_random_keys() const {
  std::vector<RandomKey> source_keys;
  for (const RandomSource& source : random_sources_) {
    if (source) {
      source_keys.push_back({source->first, advance_iterator(source->second).cast<std::uint64_t>()});
    } else {
      static std::random_device entropy;  // the GIL guards it
      source_keys.push_back({entropy(), entropy()});
    }
  }
  std::vector<RandomKey> call_keys;
  call_keys.reserve(random_source_indices_.size());
  for (const std::size_t index : random_source_indices_) {
    call_keys.push_back(source_keys[index]);
  }
  return call_keys;
}

void StepSession::mark_written() const {
  const py::object version = advance_iterator(versions_);
  for (const py::list& stamp : written_stamps_) {
    stamp[0] = version;
  }
}

void StepSession::advance_counters() {
  ++row_;
  for (std::size_t index = 0; index < counters_.size(); ++index) {
    const auto& [container, key, increment] = counters_[index];
    expected_counts_[index] += increment;
    container[key] = expected_counts_[index];
  }
}

py::object StepSession::run(const py::tuple& snapshot, const py::tuple& arguments, bool is_locked) {
  std::vector<ArrayView> views;
  if (!(is_locked || is_short_) || !is_unchanged(snapshot) || (!is_locked && has_running_sessions()) ||
      !has_coefficients() || !session_.try_view_arguments(arguments, views)) {
    return py::none();
  }
  for (const py::array& table : tables_) {
    ArrayView& view = views.emplace_back(create_array_view(table));
    view.data += row_ * view.strides[0];
    view.shape[0] = 1;
  }
  Session::PreparedRun run = session_.prepare_run(arguments, views);
  const std::vector<RandomKey> call_keys = draw_random_keys();
  run.request.call_keys = call_keys;
  if (!callback_.is_none()) {
    run.request.callback = create_callback(callback_);
  }
  const auto start_time = std::chrono::steady_clock::now();
  RunResult result{};
  try {
    std::optional<py::gil_scoped_release> released_gil;
    if (is_locked) {
      released_gil.emplace();
    }
    result = session_.program_.run(run.request);
  } catch (...) {
    mark_written();
    throw;
  }
  is_short_ = callback_.is_none() && std::chrono::steady_clock::now() - start_time < max_gil_hold_time;
  mark_written();
  advance_counters();
  return py::make_tuple(run.results, result.diverged);
}

}  // namespace fastnn
