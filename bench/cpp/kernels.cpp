// Times each kernel's forward pass, input gradient and weight gradient, packing included.
#include <benchmark/benchmark.h>

#include "convolution_calls.h"
#include "peak_flops.h"
#include "runtime/dispatch.h"
#include "timing.h"

namespace fastnn::bench {
namespace {

std::string format_name(std::string name, const Integers& sizes) {
  for (const Index size : sizes) {
    name.append("/").append(std::to_string(size));
  }
  return name;
}

void register_dense(Index row_count, Index input_count, Index output_count) {
  const std::string name = format_name("dense", {row_count, input_count, output_count});
  const Shape x{row_count, input_count};
  const Shape y{row_count, output_count};
  const Shape weight{input_count, output_count};
  register_calls(name + "/forward", {{"dense", {{"x", x}, {"weight", weight}}, {{"y", y}}}});
  register_calls(name + "/input",
                 {{"dense", {{"x", y}, {"weight", weight}}, {{"y", x}}, create_transposed_attribute()}});
  register_calls(name + "/weight",
                 {{"dense_weight_gradient", {{"x", x}, {"upstream", y}}, {{"weight", weight}}}});
}

std::string format_layer_name(const std::string& algorithm, const ConvolutionLayer& layer) {
  return format_name(algorithm, {layer.batch_size, layer.image_size, layer.channel_count, layer.filter_count,
                                 layer.window_size, layer.stride, layer.group_count});
}

// A positive `tile_size` selects Winograd's algorithm.
void register_convolution(const ConvolutionLayer& layer, Index tile_size = 0) {
  const std::string name = format_layer_name(tile_size > 0 ? "winograd" : "convolution", layer);
  register_calls(name + "/forward", layer.create_pass_calls(false, tile_size));
  register_calls(name + "/input", layer.create_pass_calls(true, tile_size));
  register_calls(name + "/weight", layer.create_weight_gradient_calls(tile_size));
}

// Every gradient is nonzero and every argmax is the first pixel, which has better locality than real data.
void register_pooled_gradients(const ConvolutionLayer& layer) {
  const std::string name = format_layer_name("pooled", layer);
  const Shape pooled{layer.batch_size, layer.image_size / 2, layer.image_size / 2, layer.filter_count};
  const Attributes attributes = merge_attributes(
      layer.create_geometry_attributes(),
      {{"pool", Integers{2, 2}}, {"unpooled", Integers{layer.image_size, layer.image_size}}});
  register_calls(name + "/input",
                 {{"pooled_input_gradient",
                   {{"upstream", pooled}, {"argmax", pooled}, {"weight", layer.weight_shape()}},
                   {{"y", layer.input_shape()}},
                   attributes}});
  register_calls(name + "/weight", {{"pooled_weight_gradient",
                                     {{"upstream", pooled}, {"argmax", pooled}, {"x", layer.input_shape()}},
                                     {{"weight", layer.weight_shape()}},
                                     attributes}});
}

void register_recurrent(const std::string& cell, Index gate_count, Index row_count, Index step_count,
                        Index unit_count) {
  const std::string name = format_name(cell, {row_count, step_count, unit_count});
  const Shape weight{unit_count, gate_count * unit_count};
  const Shape hidden{row_count, step_count, unit_count};
  const Shape gates{row_count, step_count, gate_count * unit_count};
  const Shape extras{row_count, step_count, 2 * unit_count};
  const Shape forward{unit_count, get_active_isa().count_packed_columns(gate_count * unit_count)};
  const Shape backward{gate_count * unit_count, get_active_isa().count_packed_columns(unit_count)};
  Shapes saved{{"sequence", hidden}, {"gates", gates}};
  if (gate_count > 1) {
    saved["extras"] = extras;
  }
  register_calls(name + "/forward", {{"pack_gates", {{"weight", weight}}, {{"packed", forward}}},
                                     {cell, {{"input", gates}, {"packed", forward}}, saved}});
  saved["packed"] = backward;
  register_calls(
      name + "/input",
      {{"pack_matrix", {{"weight", weight}}, {{"packed", backward}}, create_transposed_attribute()},
       {cell + "_gradient", saved, {{"input", gates}}}});
  register_calls(name + "/weight",
                 {{"dense_weight_gradient", {{"x", hidden}, {"upstream", gates}}, {{"weight", weight}}}});
}

void register_batch_norm() {
  const Shape x{65536, 16};
  const Shape channels{16};
  const Attributes epsilon{{"epsilon", 1e-5}};
  const Shapes inputs{{"x", x}, {"mean", channels}, {"variance", channels}, {"weight", channels}};
  const auto extend_inputs = [&](Shapes additional) {
    additional.insert(inputs.begin(), inputs.end());
    return additional;
  };
  register_calls("batch_norm/moments",
                 {{"moments", {{"x", x}}, {{"mean", channels}, {"variance", channels}}}});
  register_calls("batch_norm/forward",
                 {{"normalize", extend_inputs({{"shift", channels}}), {{"y", x}}, epsilon}});
  register_calls(
      "batch_norm/input",
      {{"normalize_input_gradient",
        extend_inputs({{"upstream", x}, {"weight_gradient", channels}, {"shift_gradient", channels}}),
        {{"y", x}},
        epsilon}});
  register_calls("batch_norm/weight", {{"normalize_weight_gradient",
                                        extend_inputs({{"upstream", x}}),
                                        {{"weight", channels}, {"shift", channels}},
                                        epsilon}});
}

void register_embedding() {
  const Shape tokens{20000};
  const Shape table{1000, 128};
  const Shape y{20000, 128};
  register_calls("embedding/forward", {{"embedding", {{"tokens", tokens}, {"weight", table}}, {{"y", y}}}});
  register_calls("embedding/weight", {{"embedding_gradient",
                                       {{"tokens", tokens}, {"upstream", y}},
                                       {{"weight", table}},
                                       {{"vocabulary", Integers{1000}}}}});
}

void register_pooling() {
  const Shape unpooled{64, 28, 28, 32};
  const Shape pooled{64, 14, 14, 32};
  const Attributes attributes = create_window_attributes(2, 2, 0);
  register_calls("max_pool/forward",
                 {{"max_pool", {{"x", unpooled}}, {{"y", pooled}, {"argmax", pooled}}, attributes}});
  register_calls(
      "max_pool/input",
      {{"max_pool_gradient", {{"upstream", pooled}, {"argmax", pooled}}, {{"y", unpooled}}, attributes}});
  register_calls("average_pool/forward", {{"average_pool", {{"x", unpooled}}, {{"y", pooled}}, attributes}});
  register_calls("average_pool/input",
                 {{"average_pool_gradient", {{"upstream", pooled}}, {{"y", unpooled}}, attributes}});
}

void register_elementwise() {
  const Shape x{1024, 1000};
  for (const std::string name : {"relu", "sigmoid", "tanh", "softmax"}) {
    register_calls(name + "/forward", {{name, {{"x", x}}, {{"y", x}}}});
    register_calls(name + "/input", {{name + "_gradient", {{"upstream", x}, {"output", x}}, {{"y", x}}}});
  }
  register_calls("dropout", {{"dropout", {{"x", x}}, {{"y", x}}, {{"rate", 0.5}, {"stream", Integers{1}}}}});
  for (const std::string name : {"cross_entropy", "binary_cross_entropy", "squared_error"}) {
    register_calls(name, {{name, {{"x", x}, {"targets", x}}, {{"mean", {}}, {"gradient", x}}}});
  }
  for (const NamedUpdate& update : {NamedUpdate{"momentum", 2, {"velocity"}},
                                    NamedUpdate{"adam", 4, {"first_moment", "second_moment"}}}) {
    register_calls(update.algorithm, {{"update", {{"gradient", x}}, {}, {}, update}});
  }
}

void register_benchmarks() {
  register_dense(32, 64, 64);
  register_dense(128, 784, 256);
  register_dense(256, 2048, 2048);
  register_dense(2048, 2048, 2048);
  register_convolution(
      {.batch_size = 64, .image_size = 32, .channel_count = 3, .filter_count = 64, .window_size = 3});
  register_convolution(
      {.batch_size = 64, .image_size = 14, .channel_count = 32, .filter_count = 64, .window_size = 3});
  register_convolution({.batch_size = 64,
                        .image_size = 32,
                        .channel_count = 16,
                        .filter_count = 32,
                        .window_size = 3,
                        .stride = 2});
  register_convolution(
      {.batch_size = 32, .image_size = 28, .channel_count = 50, .filter_count = 100, .window_size = 5});
  register_convolution({.batch_size = 32,
                        .image_size = 28,
                        .channel_count = 96,
                        .filter_count = 96,
                        .window_size = 3,
                        .group_count = 96});
  register_convolution(
      {.batch_size = 64, .image_size = 32, .channel_count = 16, .filter_count = 16, .window_size = 3}, 4);
  register_convolution(
      {.batch_size = 64, .image_size = 16, .channel_count = 128, .filter_count = 128, .window_size = 3}, 4);
  register_convolution(
      {.batch_size = 32, .image_size = 28, .channel_count = 50, .filter_count = 100, .window_size = 5}, 4);
  register_pooled_gradients(
      {.batch_size = 64, .image_size = 14, .channel_count = 32, .filter_count = 64, .window_size = 3});
  register_recurrent("lstm", 4, 64, 28, 128);
  register_recurrent("lstm", 4, 32, 64, 256);
  register_recurrent("gru", 3, 32, 100, 64);
  register_recurrent("rnn", 1, 32, 100, 128);
  register_batch_norm();
  register_embedding();
  register_pooling();
  register_elementwise();
}

}  // namespace
}  // namespace fastnn::bench

int main(int argument_count, char** arguments) {
  benchmark::Initialize(&argument_count, arguments);
  benchmark::AddCustomContext("instruction set", fastnn::get_active_isa().name);
  benchmark::AddCustomContext("FMA peak, GFLOP/s", std::to_string(fastnn::bench::get_peak_flops() / 1e9));
  fastnn::bench::register_benchmarks();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
