// The forward pass of attention: see problem.h. y and the optional "statistics" are overwritten.
//
// A block of queries visits the keys one block at a time with an online softmax: it keeps a running maximum
// and sum for each query, and rescales y when the maximum grows. Key blocks begin at fixed positions, and all
// sums run in the order of the keys, so a query's result depends on no other query and on no later key.
#include "kernels/attention/schedule.h"
#include "kernels/attention/weights.h"
#include "kernels/common/axes.h"
#include "kernels/registry.h"

namespace fastnn::FASTNN_ISA {
namespace {

// Measured on Zen 3: sizes from 64 to 256 are within 3% of each other.
constexpr Index forward_key_block_size = 256;

// Replaces the scores of one vector of queries by unnormalized weights, and returns their sum before dropout.
template <class Dropout>
FASTNN_INLINE Vector compute_attention_weights(float* scores, Index key_count, Index query, Vector maximum,
                                               const Dropout dropout) {
  Vector sum(0.0F);
  for_each_key_group(key_count, [&](Index key, auto& weights) FASTNN_INLINE_LAMBDA {
    weights.compute_exponentials(scores + key * score_stride, maximum);
    weights.for_each_key([&](Vector weight, int index) FASTNN_INLINE_LAMBDA {
      sum += weight;
      FullAccess::store(scores + (key + index) * score_stride,
                        dropout.drop_values(key + index, query, weight));
    });
  });
  return sum;
}

// Computes the outputs of one key head at a time, in the scratch memory of one thread.
class AttentionWorker {
 public:
  AttentionWorker(const AttentionProblem& problem, ScratchAllocator& allocator)
      : problem_(problem),
        queries_(allocator, max_block_query_count, problem.query_layout.size, problem.is_paired,
                 HeadMatrix::transposed),
        scores_(allocate_scores(allocator, forward_key_block_size)),
        pair_buffer_(allocate_scores(allocator, problem.is_paired ? forward_key_block_size : 0)),
        output_stride_(get_head_matrix_stride(problem.value_layout.size)),
        outputs_(allocator.allocate_floats(max_block_query_count * output_stride_)),
        maxima_(allocator.allocate_floats(max_block_query_count)),
        sums_(allocator.allocate_floats(max_block_query_count)),
        factors_(allocator.allocate_floats(max_block_query_count)),
        keys_(allocator, problem.max_key_length, problem.key_layout.size, problem.is_paired,
              HeadMatrix::left),
        values_(allocator, problem.max_key_length, problem.value_layout.size, problem.is_paired,
                HeadMatrix::right) {}

  void load_key_head(Index sequence, Index key_head) {
    const HeadLayout& key_layout = problem_.key_layout;
    const HeadLayout& value_layout = problem_.value_layout;
    const Index length = key_layout.get_length(sequence);
    keys_.load_rows(problem_.key.data() + key_layout.get_offset(sequence, 0, key_head),
                    key_layout.row_stride(), length);
    values_.load_rows(problem_.value.data() + value_layout.get_offset(sequence, 0, key_head),
                      value_layout.row_stride(), length);
  }

  // `y` and `statistics`, which may be null, are the whole tensors.
  void attend_queries(const Context& context, Index sequence, Index head, Range queries, float* y,
                      float* statistics) {
    const HeadLayout& layout = problem_.query_layout;
    queries_.load_rows(problem_.query.data() + layout.get_offset(sequence, queries.begin, head),
                       layout.row_stride(), queries.size(), get_score_factor(problem_));
    // A finite maximum gives a masked score the weight 0, where -infinity would give NaN.
    fill_floats(maxima_, max_block_query_count, std::numeric_limits<float>::lowest());
    zero_floats(sums_, max_block_query_count);
    const Index key_count = problem_.key_layout.get_length(sequence);
    for (Index first = 0; first < key_count; first += forward_key_block_size) {
      const ScoreBlock block(problem_, sequence, head, queries,
                             {first, std::min(first + forward_key_block_size, key_count)});
      if (first > 0 && block.keys.size() == 0) {
        break;
      }
      accumulate_block(context, block);
    }
    const Vector dropout_factor(1 / (1 - problem_.dropout_rate));
    for (Index query = 0; query < queries.size(); query += lanes) {
      const Vector sum = FullAccess::load(sums_ + query);
      const Vector reciprocal = zero_where(sum == Vector(0.0F), divide(Vector(1.0F), sum));
      FullAccess::store(sums_ + query, reciprocal);
      FullAccess::store(factors_ + query, reciprocal * dropout_factor);
    }
    scale_outputs(queries.size(), y + problem_.output_layout.get_offset(sequence, queries.begin, head),
                  problem_.output_layout.row_stride());
    if (statistics != nullptr) {
      float* const destination = statistics + problem_.get_statistics_offset(sequence, head) + queries.begin;
      copy_floats(maxima_, destination, queries.size());
      copy_floats(sums_, destination + layout.get_length(sequence), queries.size());
    }
  }

 private:
  void accumulate_block(const Context& context, const ScoreBlock& block) {
    block.compute_products(keys_, block.keys.begin, queries_, scores_);
    block.mask_scores(problem_.mask, scores_);
    if (problem_.dropout_rate > 0) {
      update_softmax(block, WeightDropout(problem_, context, block));
    } else {
      update_softmax(block, NoWeightDropout());
    }
    const bool accumulate = block.keys.begin > 0;
    if (accumulate) {
      scale_outputs(block.queries.size(), outputs_, output_stride_);
    }
    block.for_each_query_strip([&](Range strip, Index key_count) {
      values_.sum_weighted_rows({scores_ + strip.begin, 1, score_stride}, strip.size(),
                                {block.keys.begin, block.keys.begin + key_count},
                                {outputs_ + strip.begin * output_stride_, output_stride_, {}, accumulate},
                                pair_buffer_);
    });
  }

  // Replaces the scores by unnormalized weights, and sets `factors_` to the correction of earlier sums.
  template <class Dropout>
  void update_softmax(const ScoreBlock& block, const Dropout dropout) {
    for (Index query = 0; query < block.queries.size(); query += lanes) {
      float* const scores = scores_ + query;
      const Index key_count = block.count_strip_keys(query);
      const Vector maximum = find_maximum(scores, key_count, FullAccess::load(maxima_ + query));
      const Vector sum = compute_attention_weights(scores, key_count, query, maximum, dropout);
      ScoreVectors<1> correction;
      correction.compute_exponentials(maxima_ + query, maximum);
      FullAccess::store(factors_ + query, correction.values[0]);
      FullAccess::store(sums_ + query,
                        xsimd::fma(FullAccess::load(sums_ + query), correction.values[0], sum));
      FullAccess::store(maxima_ + query, maximum);
    }
  }

  FASTNN_INLINE static Vector find_maximum(const float* scores, Index key_count, Vector maximum) {
    const auto load_scores = [=](Index key) FASTNN_INLINE_LAMBDA {
      return FullAccess::load(scores + key * score_stride);
    };
    Index key = 0;
    for (; key + 4 <= key_count; key += 4) {
      maximum = xsimd::max(maximum, xsimd::max(xsimd::max(load_scores(key), load_scores(key + 1)),
                                               xsimd::max(load_scores(key + 2), load_scores(key + 3))));
    }
    for (; key < key_count; ++key) {
      maximum = xsimd::max(maximum, load_scores(key));
    }
    return maximum;
  }

  // Stores the outputs of each query, multiplied by its element of `factors_`.
  void scale_outputs(Index query_count, float* destination, Index stride) const {
    for_each_row_vector(
        query_count, problem_.output_layout.size,
        [=, source = outputs_, source_stride = output_stride_, factors = factors_](Index query)
            FASTNN_INLINE_LAMBDA {
              return [=, factor = Vector(factors[query])](Index column, auto access) FASTNN_INLINE_LAMBDA {
                access.store(destination + query * stride + column,
                             access.load(source + query * source_stride + column) * factor);
              };
            });
  }

  const AttentionProblem& problem_;
  HeadMatrix queries_;
  float* scores_;
  float* pair_buffer_;
  Index output_stride_;
  float* outputs_;
  float* maxima_;
  float* sums_;
  float* factors_;
  HeadMatrix keys_;
  HeadMatrix values_;
};

class AttentionKernel {
 public:
  explicit AttentionKernel(Call& call)
      : problem_(call),
        y_(call.output("y", problem_.output_layout.element_count())),
        statistics_(call.optional_output("statistics", problem_.count_statistics())) {
    if (problem_.mask.tensor) {
      mask_range_ = call.create_parallel_range(problem_.mask.tensor.size(), 1.0 / lanes, lanes);
    }
    const AttentionSchedule schedule(call, problem_, problem_.key_layout.size + problem_.value_layout.size);
    thread_count_ = schedule.thread_count;
    tasks_.reserve(schedule.groups.size());
    for (HeadGroup group : schedule.groups) {
      const Partition blocks = partition_queries(problem_.query_layout.get_length(group.sequence));
      group.split_count = std::min(group.split_count, blocks.chunk_count() * problem_.group_size);
      for (Index part = 0; part < group.split_count; ++part) {
        tasks_.push_back({group, part});
      }
    }
    ScratchAllocator allocator;
    const AttentionWorker worker(problem_, allocator);
    call.reserve_scratch(allocator.size());
  }

  void operator()(Context& context) const {
    if (problem_.mask.tensor) {
      mask_range_.run(context, [&](Range elements, float*) { problem_.mask.validate_values(elements); });
    }
    context.team.parallel_for(std::ssize(tasks_), thread_count_, [&](Index index, float* scratch) {
      run_task(context, tasks_[index], scratch);
    });
  }

 private:
  // The parts of a group take its query blocks in turn, which balances the causal triangle.
  struct Task {
    HeadGroup group;
    Index part;
  };

  void run_task(const Context& context, const Task& task, float* scratch) const {
    ScratchAllocator allocator(scratch);
    AttentionWorker worker(problem_, allocator);
    const auto& [sequence, key_heads, split_count] = task.group;
    const Partition blocks = partition_queries(problem_.query_layout.get_length(sequence));
    const Index group_size = problem_.group_size;
    for (Index key_head = key_heads.begin; key_head < key_heads.end; ++key_head) {
      worker.load_key_head(sequence, key_head);
      for (Index item = task.part; item < blocks.chunk_count() * group_size; item += split_count) {
        worker.attend_queries(context, sequence, key_head * group_size + item % group_size,
                              blocks[item / group_size], y_.data(), statistics_.data());
      }
    }
  }

  AttentionProblem problem_;
  Out y_;
  Out statistics_;
  ParallelRange mask_range_;
  std::vector<Task> tasks_;
  int thread_count_ = 1;
};

}  // namespace

void add_attention_kernels(Registry& registry) { registry["attention"] = create_kernel<AttentionKernel>; }

}  // namespace fastnn::FASTNN_ISA
