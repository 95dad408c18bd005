// Compares kernels with float64 reference loops, for CPUs on which the Python tests cannot run.
#include <cmath>
#include <cstdio>

#include "convolution_calls.h"

namespace fastnn {
namespace {

using Doubles = std::vector<double>;

int passed_count = 0;
int failed_count = 0;

Fixture create_fixture(const std::vector<NamedCall>& calls, float low = -1, float high = 1) {
  return {calls, Storage::result, low, high};
}

Fixture run_fixture(Fixture fixture) {
  Program(fixture.descriptor).run(fixture.run);
  return fixture;
}

void expect_close(const std::string& name, std::span<const float> actual, const Doubles& expected) {
  double scale = 1e-2;
  for (const double value : expected) {
    scale = std::max(scale, std::abs(value));
  }
  const double tolerance = 5e-5 * scale;
  const auto is_within_tolerance = [&](double actual_value, double expected_value) {
    return std::abs(actual_value - expected_value) <= tolerance;
  };
  const bool is_close = std::ranges::equal(actual, expected, is_within_tolerance);
  ++(is_close ? passed_count : failed_count);
  if (!is_close) {
    const auto [actual_value, expected_value] = std::ranges::mismatch(actual, expected, is_within_tolerance);
    if (actual.size() != expected.size()) {
      std::printf("%s: got %zu elements, expected %zu\n", name.c_str(), actual.size(), expected.size());
    } else {
      std::printf("%s: element %td is %.9g, expected %.9g within %.3g\n", name.c_str(),
                  actual_value - actual.begin(), *actual_value, *expected_value, tolerance);
    }
  }
}

// Checks the forward pass and both gradients of y = sum(x * weight). `for_each_term` enumerates the indices
// (x, weight, y) of each term.
template <class Terms>
void check_bilinear_passes(const std::string& name, const std::array<std::vector<NamedCall>, 3>& passes,
                           const Terms& for_each_term) {
  const Fixture forward = run_fixture(create_fixture(passes[0]));
  const Fixture input = run_fixture(create_fixture(passes[1]));
  const Fixture weight = run_fixture(create_fixture(passes[2]));
  std::array sums{Doubles(forward["y"].size()), Doubles(input["y"].size()), Doubles(weight["weight"].size())};
  const std::array left{forward["x"], input["x"], weight["x"]};
  const std::array right{forward["weight"], input["weight"], weight["upstream"]};
  for_each_term([&](Index x, Index w, Index y) {
    sums[0][y] += double{left[0][x]} * right[0][w];
    sums[1][x] += double{left[1][y]} * right[1][w];
    sums[2][w] += double{left[2][x]} * right[2][y];
  });
  expect_close(name + " forward", forward["y"], sums[0]);
  expect_close(name + " input gradient", input["y"], sums[1]);
  expect_close(name + " weight gradient", weight["weight"], sums[2]);
}

void check_dense(Index row_count, Index input_count, Index output_count) {
  const Shape x{row_count, input_count};
  const Shape y{row_count, output_count};
  const Shape weight{input_count, output_count};
  const NamedCall forward{"dense", {{"x", x}, {"weight", weight}}, {{"y", y}}};
  const NamedCall input{"dense", {{"x", y}, {"weight", weight}}, {{"y", x}}, create_transposed_attribute()};
  const NamedCall gradient{"dense_weight_gradient", {{"x", x}, {"upstream", y}}, {{"weight", weight}}};
  check_bilinear_passes("dense", {{{forward}, {input}, {gradient}}}, [&](const auto& add_term) {
    for (Index index = 0; index < row_count * output_count; ++index) {
      for (Index k = 0; k < input_count; ++k) {
        add_term(index / output_count * input_count + k, k * output_count + index % output_count, index);
      }
    }
  });
}

void check_convolution(const ConvolutionLayer& layer, Index tile_size = 0) {
  const Index image_size = layer.image_size / layer.stride;
  const Index input_channels = layer.channel_count / layer.group_count;
  const auto for_each_term = [&](const auto& add_term) {
    for (Index index = 0; index < count_elements(layer.output_shape()); ++index) {
      const Index filter = index % layer.filter_count;
      const Index pixel = index / layer.filter_count;
      for (Index k = 0; k < layer.window_size * layer.window_size * input_channels; ++k) {
        const Index row = pixel / image_size % image_size * layer.stride +
                          k / input_channels / layer.window_size - layer.window_size / 2;
        const Index column = pixel % image_size * layer.stride + k / input_channels % layer.window_size -
                             layer.window_size / 2;
        const Index channel =
            filter / (layer.filter_count / layer.group_count) * input_channels + k % input_channels;
        if (std::min(row, column) >= 0 && std::max(row, column) < layer.image_size) {
          const Index input_pixel =
              (pixel / image_size / image_size * layer.image_size + row) * layer.image_size + column;
          add_term(input_pixel * layer.channel_count + channel, k * layer.filter_count + filter, index);
        }
      }
    }
  };
  check_bilinear_passes("convolution with tile size " + std::to_string(tile_size),
                        {layer.create_pass_calls(false, tile_size), layer.create_pass_calls(true, tile_size),
                         layer.create_weight_gradient_calls(tile_size)},
                        for_each_term);
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

void check_elementwise(const std::string& name, float low, double (*function)(double)) {
  const Fixture fixture = run_fixture(create_fixture({{name, {{"x", {1003}}}, {{"y", {1003}}}}}, low, 9));
  Doubles expected;
  std::ranges::transform(fixture["x"], std::back_inserter(expected), function);
  expect_close(name, fixture["y"], expected);
}

void check_pooling(Index channel_count) {
  const Shapes x{{"x", {1, 2, 2, channel_count}}};
  const Shapes y{{"y", {1, 1, 1, channel_count}}};
  const Fixture max_pool =
      run_fixture(create_fixture({{"max_pool", x, y, create_window_attributes(2, 2, 0)}}));
  const Fixture mean =
      run_fixture(create_fixture({{"average_pool", x, y, create_window_attributes(2, 2, 0)}}));
  Doubles maxima(channel_count, -1);
  Doubles means(channel_count);
  for (Index index = 0; index < 4 * channel_count; ++index) {
    maxima[index % channel_count] = std::max<double>(maxima[index % channel_count], max_pool["x"][index]);
    means[index % channel_count] += mean["x"][index] / 4;
  }
  expect_close("max_pool", max_pool["y"], maxima);
  expect_close("average_pool", mean["y"], means);
}

void check_moments(Index row_count, Index column_count) {
  const Fixture fixture =
      run_fixture(create_fixture({{"moments",
                                   {{"x", {row_count, column_count}}},
                                   {{"mean", {column_count}}, {"variance", {column_count}}}}},
                                 9, 12));
  Doubles mean(column_count);
  Doubles variance(column_count);
  for (Index index = 0; index < row_count * column_count; ++index) {
    mean[index % column_count] += fixture["x"][index] / static_cast<double>(row_count);
  }
  for (Index index = 0; index < row_count * column_count; ++index) {
    variance[index % column_count] +=
        std::pow(fixture["x"][index] - mean[index % column_count], 2) / static_cast<double>(row_count);
  }
  expect_close("mean", fixture["mean"], mean);
  expect_close("variance", fixture["variance"], variance);
}

void check_cross_entropy(Index class_count) {
  const Shape x{1, class_count};
  Fixture fixture = create_fixture(
      {{"cross_entropy", {{"x", x}, {"labels", {1}}}, {{"mean", {}}, {"gradient", x}}}}, -5, 5);
  fixture.get_array<std::int32_t>("labels")[0] = 1;
  fixture = run_fixture(std::move(fixture));
  double total = 0;
  for (const float logit : fixture["x"]) {
    total += std::exp(logit);
  }
  Doubles gradient;
  for (Index index = 0; index < class_count; ++index) {
    gradient.push_back(std::exp(fixture["x"][index]) / total - (index == 1 ? 1 : 0));
  }
  expect_close("cross_entropy", fixture["mean"], {std::log(total) - fixture["x"][1]});
  expect_close("cross_entropy gradient", fixture["gradient"], gradient);
}

void check_lstm(Index step_count, Index unit_count) {
  const Shape packed{unit_count,
                     get_active_isa().count_packed_columns(4 * round_up(unit_count, get_active_isa().lanes))};
  const Fixture fixture = run_fixture(
      create_fixture({{"pack_gates", {{"weight", {unit_count, 4 * unit_count}}}, {{"packed", packed}}},
                      {"lstm",
                       {{"input", {1, step_count, 4 * unit_count}}, {"packed", packed}},
                       {{"last", {1, unit_count}}}}},
                     -0.5, 0.5));
  Doubles hidden(unit_count);
  Doubles cell(unit_count);
  for (Index step = 0; step < step_count; ++step) {
    const auto input = fixture["input"].subspan(step * 4 * unit_count, 4 * unit_count);
    Doubles gates(input.begin(), input.end());
    for (Index index = 0; index < unit_count * 4 * unit_count; ++index) {
      gates[index % (4 * unit_count)] += hidden[index / (4 * unit_count)] * fixture["weight"][index];
    }
    for (Index unit = 0; unit < unit_count; ++unit) {
      cell[unit] = sigmoid(gates[unit_count + unit]) * cell[unit] +
                   sigmoid(gates[unit]) * std::tanh(gates[2 * unit_count + unit]);
      hidden[unit] = sigmoid(gates[3 * unit_count + unit]) * std::tanh(cell[unit]);
    }
  }
  expect_close("lstm", fixture["last"], hidden);
}

void check_adam(Index size) {
  const NamedUpdate update{"adam", 4, {"first_moment", "second_moment"}};
  Fixture fixture = create_fixture({{"update", {{"gradient", {size}}}, {}, {}, update}}, 0, 1);
  const std::span<const float> coefficients = fixture["coefficients"];
  Doubles expected;
  for (Index index = 0; index < size; ++index) {
    const double gradient = fixture["gradient"][index];
    const double mean = std::lerp(fixture["first_moment"][index], gradient, coefficients[2]);
    const double square = std::lerp(fixture["second_moment"][index], gradient * gradient, coefficients[3]);
    expected.push_back(fixture["parameter"][index] -
                       coefficients[0] * mean / (std::sqrt(square) + coefficients[1]));
  }
  expect_close("adam", run_fixture(std::move(fixture))["parameter"], expected);
}

void run_all_checks() {
  for (const Index width : {2, 3, 4, 7, 16, 17, 33, 100}) {
    check_dense(width + 3, 301, width);
    check_dense(290, width, 2 * width + 1);
    check_convolution({.batch_size = 2,
                       .image_size = 8,
                       .channel_count = 3,
                       .filter_count = width,
                       .window_size = 3,
                       .stride = 2});
    check_convolution({.batch_size = 2,
                       .image_size = 5,
                       .channel_count = width,
                       .filter_count = width,
                       .window_size = 3,
                       .group_count = width});
    check_convolution(
        {.batch_size = 2, .image_size = 7, .channel_count = width, .filter_count = 9, .window_size = 3}, 2);
    check_convolution(
        {.batch_size = 2, .image_size = 9, .channel_count = 5, .filter_count = width, .window_size = 3}, 4);
    check_convolution(
        {.batch_size = 1, .image_size = 9, .channel_count = width, .filter_count = 5, .window_size = 5}, 4);
    check_pooling(width);
    check_moments(700, width);
    check_cross_entropy(width);
    check_lstm(5, width);
    check_adam(width);
  }
  check_elementwise("relu", -9, [](double x) { return std::max(x, 0.0); });
  check_elementwise("sigmoid", -200, sigmoid);
  check_elementwise("tanh", -9, [](double x) { return std::tanh(x); });
  check_elementwise("gelu", -9, [](double x) { return x * std::erfc(-x / std::sqrt(2)) / 2; });
  check_elementwise("softplus", -9, [](double x) { return std::log1p(std::exp(x)); });
  check_elementwise("exp", -9, [](double x) { return std::exp(x); });
  check_elementwise("log", 0.01F, [](double x) { return std::log(x); });
  check_elementwise("sqrt", 0, [](double x) { return std::sqrt(x); });
}

}  // namespace
}  // namespace fastnn

int main() {  // NOLINT(bugprone-exception-escape): an exception fails the run
  for (const int thread_count : {1, 3}) {
    fastnn::set_threading({thread_count, true});
    fastnn::run_all_checks();
  }
  std::printf("%s: %d passed, %d failed\n", fastnn::get_active_isa().name.c_str(), fastnn::passed_count,
              fastnn::failed_count);
  return fastnn::failed_count > 0 ? 1 : 0;
}
