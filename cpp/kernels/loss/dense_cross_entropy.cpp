// An output layer and its cross-entropy, on one chunk of rows at a time. For each row:
//
//     logits = x W + bias
//     losses = -log(softmax(logits))[label];    uniform_losses = the mean of -log(softmax(logits))
//     ranks = the number of classes that precede the label in descending order of logits
//
// x is (..., inputs), and W is (inputs, classes) or, with "transposed", its transpose. The outputs
// "x_gradient", "weight_gradient" and "bias_gradient" are the gradients of
//
//     sum(factors * ((1 - smoothing) * losses + smoothing * uniform_losses))
//
// They are computed while the chunk's logits exist, so no GEMM is repeated, and they are not accumulated.
// Every output is optional. Chunks depend only on the row count. precision.h describes bfloat16.
#include <cmath>

#include "gemm/gemm.h"
#include "kernels/common/precision.h"
#include "kernels/loss/label_scores.h"
#include "kernels/normalization/softmax.h"
#include "kernels/registry.h"
#include "simd/row_operations.h"

namespace fastnn::FASTNN_ISA {
namespace {

// Each chunk packs W twice, and reads and writes its gradient, which costs as much as about 20 rows.
constexpr Index max_logit_chunk_rows = 256;

// A parallel GEMM of two unpacked float32 matrices. The left one may be transposed.
class UnpackedGemm {
 public:
  UnpackedGemm() = default;
  // The depth of `shape` counts values, also if `is_paired`.
  UnpackedGemm(Call& call, const GemmShape& shape, bool is_paired)
      : is_paired_(is_paired),
        thread_count_(call.request_threads(estimate_gemm_cycles(shape))),
        grid_(shape, thread_count_),
        depth_(shape.depth),
        depth_blocks_(Partition::create_with_max_chunk_size(
            depth_, depth_ > 4 * block_depth ? block_depth : depth_, 2)) {
    const Index pair_count =
        grid_.get_row_range(0).size() * get_paired_stride(depth_blocks_.max_chunk_size());
    call.reserve_scratch(gemm_scratch_size + (is_paired ? pair_count : 0));
  }

  // The depth is the outer loop, so that a left operand as deep as the vocabulary is read only once.
  void run(Context& context, const StridedMatrix& a, const UnpackedMatrix& b, const OutputMatrix& c) const {
    context.team.parallel_for(grid_.task_count(), thread_count_, [&](Index task, float* scratch) {
      const Range rows = grid_.get_row_range(task);
      const Range columns = grid_.get_column_range(task);
      for (Index block = 0; block < depth_blocks_.chunk_count(); ++block) {
        const Range depths = depth_blocks_[block];
        OutputMatrix sums = c.slice_from(rows.begin, columns.begin);
        sums.accumulate = c.accumulate || block > 0;
        sums.epilogue = depths.end == depth_ ? sums.epilogue : Epilogue{};
        const StridedMatrix left = a.slice_from(rows.begin, depths.begin);
        gemm(is_paired_ ? convert_to_pairs(left, rows.size(), depths.size(), scratch + gemm_scratch_size)
                        : left,
             b.slice_from(depths.begin, columns.begin).view_as_pairs(is_paired_, depths.size()), sums,
             {rows.size(), columns.size(), get_stored_depth(depths.size(), is_paired_)}, scratch);
      }
    });
  }

 private:
  static StridedMatrix convert_to_pairs(const StridedMatrix& a, Index row_count, Index depth, float* pairs) {
    if (a.depth_stride == 1) {
      return pair_rows(a, row_count, depth, pairs);
    }
    for (Index k = 0; k < depth; k += 2) {
      const float* first = a.data + a.get_column_offset(k);
      interleave_pairs(first, k + 1 < depth ? first + a.depth_stride : nullptr, row_count,
                       pairs + k / 2 * row_count);
    }
    return {pairs, 1, row_count};
  }

  bool is_paired_ = false;
  int thread_count_ = 1;
  TaskGrid grid_;
  Index depth_ = 0;
  Partition depth_blocks_;
};

class DenseCrossEntropy {
 public:
  explicit DenseCrossEntropy(Call& call)
      : x_(call.input("x")),
        weight_(call.input("weight")),
        is_transposed_(call.get_flag("transposed")),
        input_count_(x_.column_count()),
        class_count_(weight_.size() / input_count_),
        bias_(call.optional_input("bias", class_count_)),
        labels_(call.input<std::int32_t>("labels", x_.row_count())),
        factors_(call.optional_input("factors", x_.row_count())),
        smoothing_(call.get_float("smoothing")),
        losses_(call.optional_output("losses", x_.row_count())),
        uniform_losses_(call.optional_output("uniform_losses", x_.row_count())),
        ranks_(call.optional_output("ranks", x_.row_count())),
        x_gradient_(call.optional_output("x_gradient", x_.size())),
        weight_gradient_(call.optional_output("weight_gradient", weight_.size())),
        bias_gradient_(call.optional_output("bias_gradient", class_count_)),
        logit_stride_(round_up_to_odd_cache_lines(class_count_)),
        chunks_(Partition::create_with_max_chunk_size(x_.row_count(), max_logit_chunk_rows)) {
    call.require(weight_.size() % input_count_ == 0, "'weight' has ", weight_.size(),
                 " elements, expected a multiple of the ", input_count_, " columns of 'x'");
    call.require(factors_ || !(x_gradient_ || weight_gradient_ || bias_gradient_),
                 "the input 'factors' is missing, expected it with a gradient output");
    call.reserve_shared(checked_multiply(chunks_.max_chunk_size(), logit_stride_));
    plans_ = {create_plan(call, chunks_.max_chunk_size()),
              create_plan(call, chunks_[chunks_.chunk_count() - 1].size())};
    call.requirements.flops = count_gemm_flops({x_.row_count(), class_count_, input_count_}) *
                              (1 + (x_gradient_ ? 1 : 0) + (weight_gradient_ ? 1 : 0));
  }

  void operator()(Context& context) const {
    for (Index chunk = 0; chunk < chunks_.chunk_count(); ++chunk) {
      const Range rows = chunks_[chunk];
      const ChunkPlan& plan = plans_[rows.size() == chunks_.max_chunk_size() ? 0 : 1];
      plan.logits.run(context, {x_.data() + rows.begin * input_count_, input_count_, 1}, view_weight(),
                      {context.shared, logit_stride_, {.bias = bias_.data()}});
      plan.rows.run(context, [&](Range range, float*) {
        for (Index row = range.begin; row < range.end; ++row) {
          score_row(rows.begin + row, context.shared + row * logit_stride_);
        }
      });
      backpropagate_chunk(context, plan, rows);
    }
  }

 private:
  // The partitions of the work for one chunk size.
  struct ChunkPlan {
    UnpackedGemm logits;
    UnpackedGemm x_gradient;
    UnpackedGemm weight_gradient;
    ParallelRange rows;
    ParallelRange classes;
  };

  ChunkPlan create_plan(Call& call, Index row_count) const {
    const bool is_paired = uses_bfloat16(call);
    const GemmShape weight_shape = is_transposed_ ? GemmShape{class_count_, input_count_, row_count}
                                                  : GemmShape{input_count_, class_count_, row_count};
    return {.logits = {call, {row_count, class_count_, input_count_}, is_paired},
            .x_gradient = {call, {row_count, input_count_, class_count_}, is_paired},
            .weight_gradient = {call, weight_shape, is_paired},
            .rows = call.create_parallel_range(row_count, estimate_softmax_cycles(class_count_)),
            .classes = call.create_parallel_range(class_count_, static_cast<double>(row_count) / lanes,
                                                  4 * cache_line_floats)};
  }

  UnpackedMatrix view_weight() const {
    return is_transposed_ ? UnpackedMatrix{weight_.data(), 1, input_count_}
                          : UnpackedMatrix{weight_.data(), class_count_, 1};
  }

  // Writes the outputs of `row`. With "factors", it also replaces `logits` by their gradient.
  void score_row(Index row, float* logits) const {
    const Index label = validate_index(labels_.data()[row], class_count_, "labels");
    if (ranks_) {
      ranks_.data()[row] = compute_class_rank(logits, class_count_, label);
    }
    const float maximum = find_row_maximum(logits, class_count_);
    const float shifted_label_logit = logits[label] - maximum;
    const float shifted_sum = uniform_losses_ ? sum_shifted_row(logits, class_count_, maximum) : 0;
    const float sum = compute_shifted_exponentials(logits, class_count_, maximum, logits);
    if (losses_) {
      losses_.data()[row] = std::log(sum) - shifted_label_logit;
    }
    if (uniform_losses_) {
      uniform_losses_.data()[row] = std::log(sum) - shifted_sum / static_cast<float>(class_count_);
    }
    if (factors_) {
      store_logit_gradient({logits, sum, class_count_}, label, factors_.data()[row], smoothing_, logits);
    }
  }

  void backpropagate_chunk(Context& context, const ChunkPlan& plan, Range rows) const {
    const float* const gradient = context.shared;
    const float* const x = x_.data() + rows.begin * input_count_;
    const bool should_accumulate = rows.begin > 0;
    if (x_gradient_) {
      const UnpackedMatrix weight = view_weight();
      plan.x_gradient.run(context, {gradient, logit_stride_, 1},
                          {weight.data, weight.column_stride, weight.row_stride},
                          {x_gradient_.data() + rows.begin * input_count_, input_count_});
    }
    if (weight_gradient_ && is_transposed_) {
      plan.weight_gradient.run(context, {gradient, 1, logit_stride_}, {x, input_count_, 1},
                               {weight_gradient_.data(), input_count_, {}, should_accumulate});
    } else if (weight_gradient_) {
      plan.weight_gradient.run(context, {x, 1, input_count_}, {gradient, logit_stride_, 1},
                               {weight_gradient_.data(), class_count_, {}, should_accumulate});
    }
    if (bias_gradient_) {
      plan.classes.run(context, [&](Range classes, float*) {
        sum_columns(gradient + classes.begin, logit_stride_, rows.size(), classes.size(),
                    bias_gradient_.data() + classes.begin, should_accumulate);
      });
    }
  }

  In x_;
  In weight_;
  bool is_transposed_;
  Index input_count_;
  Index class_count_;
  In bias_;
  IndicesIn labels_;
  In factors_;
  float smoothing_;
  Out losses_;
  Out uniform_losses_;
  Out ranks_;
  Out x_gradient_;
  Out weight_gradient_;
  Out bias_gradient_;
  Index logit_stride_;
  Partition chunks_;
  std::array<ChunkPlan, 2> plans_;  // for the first chunk, and for the last, which may be one row shorter
};

}  // namespace

void add_dense_cross_entropy_kernels(Registry& registry) {
  registry["dense_cross_entropy"] = create_kernel<DenseCrossEntropy>;
}

}  // namespace fastnn::FASTNN_ISA
