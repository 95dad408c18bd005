// Converts the tables of python/fastnn/graph/descriptor.py to a `ProgramDescriptor`.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "runtime/program.h"

namespace fastnn {

// Each tuple has the fields of the struct of the same name, in order.
using SizeExpressionTuple = std::tuple<SizeExpression::Kind, Index, Index>;
using TensorTuple = std::tuple<Storage, Index, std::vector<SizeIndex>, SizeIndex, DType>;
using EpilogueTuple = std::tuple<std::optional<TensorIndex>, bool, std::optional<TensorIndex>>;
using UpdateTuple = std::tuple<std::string, TensorIndex, std::vector<TensorIndex>, TensorIndex,
                               std::optional<TensorIndex>, std::tuple<float, float, float>>;
using FusedWorkTuple =
    std::tuple<EpilogueTuple, std::map<std::string, std::tuple<SizeIndex, SizeIndex, bool>>,
               std::map<std::string, std::tuple<SizeIndex, SizeIndex, SizeIndex>>,
               std::optional<std::pair<std::vector<SizeIndex>, std::vector<SizeIndex>>>,
               std::map<std::string, UpdateTuple>, Precision>;
using CallTuple = std::tuple<std::string, std::map<std::string, TensorIndex>,
                             std::map<std::string, TensorIndex>, AttributeMap, std::optional<FusedWorkTuple>>;

std::unique_ptr<Program> create_program(const std::vector<SizeExpressionTuple>& sizes,
                                        const std::vector<TensorTuple>& tensors,
                                        const std::vector<TensorIndex>& feeds,
                                        const std::vector<CallTuple>& calls, Index preparation_call_count);

void bind_descriptor_enums(const pybind11::module_& module);

}  // namespace fastnn
