// Elementwise stages that the dense kernel applies to each strip of its output "y", in place and in cache.
// They follow the microkernel's epilogue, and compute the bits of the separate elementwise kernels. All their
// tensors have the size of y.
#pragma once

#include "gemm/gemm.h"
#include "kernels/common/dropout.h"
#include "simd/self_gated.h"

namespace fastnn::FASTNN_ISA {

// A rectangle of y.
struct OutputBlock {
  Range rows;
  Range columns;
  Index row_stride;

  Range get_offsets(Index row) const {
    return {row * row_stride + columns.begin, row * row_stride + columns.end};
  }

  template <class Element>
  void add_prefetch_region(Operand<Element> tensor, Prefetcher& prefetcher) const {
    if (tensor) {
      prefetcher.add_region(tensor.data() + get_offsets(rows.begin).begin, columns.size(), rows.size(),
                            row_stride);
    }
  }
};

// y = f(y), and optionally derivative = f'(y), where the attribute "activation" names f.
class ActivationStage {
 public:
  ActivationStage(const Call& call, Out y)
      : y_(y), derivative_(call.optional_output("derivative", y.size())) {
    const std::string& name = call.get_string("activation");
    if (name == "gelu") {
      apply_ = select_variant<evaluate_gelu>();
    } else if (name == "gelu_tanh") {
      apply_ = select_variant<evaluate_gelu_tanh>();
    } else if (name == "silu") {
      apply_ = select_variant<evaluate_silu>();
    }
    call.require(apply_ != nullptr, "'activation' is '", name, "', expected gelu, gelu_tanh or silu");
  }

  void add_prefetch_regions(const OutputBlock& block, Prefetcher& prefetcher) const {
    block.add_prefetch_region(derivative_, prefetcher);
  }

  void apply(const Context& /*context*/, const OutputBlock& block) const {
    apply_(block, y_.data(), derivative_.data());
  }

 private:
  using Variant = void (*)(const OutputBlock&, float*, float*);

  template <ValueAndDerivative (*Evaluate)(Vector)>
  Variant select_variant() const {
    return derivative_ ? activate_block<Evaluate, true> : activate_block<Evaluate, false>;
  }

  template <ValueAndDerivative (*Evaluate)(Vector), bool StoresDerivative>
  static void activate_block(const OutputBlock& block, float* y, float* derivative) {
    for (Index row = block.rows.begin; row < block.rows.end; ++row) {
      for_each_vector(block.get_offsets(row), [=](Index offset, auto access) FASTNN_INLINE_LAMBDA {
        const ValueAndDerivative result = Evaluate(access.load(y + offset));
        access.store(y + offset, result.value);
        if constexpr (StoresDerivative) {
          access.store(derivative + offset, result.derivative);
        }
      });
    }
  }

  Out y_;
  Out derivative_;
  Variant apply_ = nullptr;
};

// side = y * side_factor * side_second_factor, then y = y * y_factor * y_second_factor. The output "side" and
// all factors are optional.
class ProductStage {
 public:
  ProductStage(const Call& call, Out y)
      : products_{read_product(call, "side", y.size()), read_product(call, "y", y.size())} {}

  void add_prefetch_regions(const OutputBlock& block, Prefetcher& prefetcher) const {
    for (const Product& product : products_) {
      for (const In factor : product.factors) {
        block.add_prefetch_region(factor, prefetcher);
      }
    }
    block.add_prefetch_region(products_[0].output, prefetcher);
  }

  void apply(const Context& /*context*/, const OutputBlock& block) const {
    const float* y = products_[1].output.data();
    for (const Product& product : products_) {
      for (Index row = block.rows.begin; product.output && row < block.rows.end; ++row) {
        for_each_vector(block.get_offsets(row),
                        [y, first = product.factors[0].data(), second = product.factors[1].data(),
                         destination = product.output.data()](Index offset, auto access)
                            FASTNN_INLINE_LAMBDA {
                              Vector value = access.load(y + offset);
                              value = first != nullptr ? value * access.load(first + offset) : value;
                              value = second != nullptr ? value * access.load(second + offset) : value;
                              access.store(destination + offset, value);
                            });
      }
    }
  }

 private:
  struct Product {
    Out output;
    std::array<In, 2> factors;
  };

  static Product read_product(const Call& call, const std::string& name, Index size) {
    return {
        call.optional_output(name, size),
        {call.optional_input(name + "_factor", size), call.optional_input(name + "_second_factor", size)}};
  }

  std::array<Product, 2> products_;
};

// y = dropout(y) + residual
class ResidualDropoutStage {
 public:
  ResidualDropoutStage(const Call& call, Out y)
      : y_(y), residual_(call.input("residual", y.size())), keys_(call, y), dropout_(call) {
    call.require(y.shape().size() > 1, "'y' has shape ", y.shape(), ", expected at least 2 axes");
  }

  void add_prefetch_regions(const OutputBlock& block, Prefetcher& prefetcher) const {
    block.add_prefetch_region(residual_, prefetcher);
  }

  void apply(const Context& context, const OutputBlock& block) const {
    for (Index row = block.rows.begin; row < block.rows.end; ++row) {
      keys_.for_each_vector_in_sample(
          context, block.get_offsets(row),
          [y = y_.data(), residual = residual_.data(), dropout = dropout_](
              Index offset, auto access, std::uint64_t key, Index index) FASTNN_INLINE_LAMBDA {
            access.store(y + offset,
                         dropout(access.load(y + offset), key, index) + access.load(residual + offset));
          });
    }
  }

 private:
  Out y_;
  In residual_;
  SampleKeys keys_;
  DropoutFunction dropout_;
};

// Passes the strips of the task that computes `task_block` to a stage.
template <class Stage>
class StageConsumer final : public StripConsumer {
 public:
  StageConsumer(const Stage& stage, const Context& context, const OutputBlock& task_block)
      : stage_(stage), context_(context), task_block_(task_block) {}

  void add_prefetch_regions(Range rows, Range columns, Prefetcher& prefetcher) const override {
    stage_.add_prefetch_regions(locate_strip(rows, columns), prefetcher);
  }

  void consume(Range rows, Range columns, const float* /*strip*/, Index /*row_stride*/) const override {
    stage_.apply(context_, locate_strip(rows, columns));
  }

 private:
  OutputBlock locate_strip(Range rows, Range columns) const {
    const Index row = task_block_.rows.begin;
    const Index column = task_block_.columns.begin;
    return {{row + rows.begin, row + rows.end},
            {column + columns.begin, column + columns.end},
            task_block_.row_stride};
  }

  const Stage& stage_;
  const Context& context_;
  OutputBlock task_block_;
};

}  // namespace fastnn::FASTNN_ISA
