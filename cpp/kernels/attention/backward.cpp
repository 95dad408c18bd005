// The backward pass of attention: see problem.h. With the weights P recomputed from "statistics",
//
//     dS = scale * P * (dropout(upstream . value) - upstream . y)
//     query gradient = dS key,    key gradient = dS^T query,    value gradient = dropout(P)^T upstream
//
// Each of the outputs "query", "key" and "value" is optional, and is overwritten.
//
// A query's gradient adds its keys in ascending order. A key's gradient adds the query blocks in descending
// order, so that the first one covers every key even if "causal" is set. A head that is shared by several
// threads is cut into tiles, which run in phases along the diagonals of their grid. That keeps both orders,
// so the result is the same for every tiling, and there are no partial sums to store.
#include "kernels/attention/schedule.h"
#include "kernels/attention/weights.h"
#include "kernels/registry.h"
#include "simd/row_operations.h"

namespace fastnn::FASTNN_ISA {
namespace {

// Measured on Zen 3: sizes from 32 to 96 are within 4% of each other.
constexpr Index backward_key_block_size = 96;
// The copies of this many keys and values, and their gradients, fill about 512 KB of L2 at a head size of 64.
// Queries are copied again for each chunk.
constexpr Index backward_key_chunk_size = 512;

struct AttentionGradientOperands {
  AttentionGradientOperands(const Call& call, const AttentionProblem& problem)
      : upstream(call.input("upstream", problem.output_layout.element_count())),
        y(call.input("y", upstream.size())),
        statistics(call.input("statistics", problem.count_statistics())),
        query_gradient(call.optional_output("query", problem.query.size())),
        key_gradient(call.optional_output("key", problem.key.size())),
        value_gradient(call.optional_output("value", problem.value.size())) {}

  In upstream;
  In y;
  In statistics;
  Out query_gradient;
  Out key_gradient;
  Out value_gradient;
};

// The rows of the key or value gradient that a tile adds to. If several query blocks add to them, they are
// kept in a contiguous buffer meanwhile.
class KeyRowSums {
 public:
  KeyRowSums(ScratchAllocator& allocator, Out gradient, const HeadLayout& layout)
      : gradient_(gradient),
        layout_(layout),
        buffer_stride_(get_head_matrix_stride(layout.size)),
        buffer_(allocator.allocate_floats(backward_key_chunk_size * buffer_stride_)) {}

  // `has_sums` tells whether an earlier tile has written the rows.
  void begin_tile(Index sequence, Index key_head, Range keys, bool is_buffered, bool has_sums) {
    rows_ = gradient_ ? gradient_.data() + layout_.get_offset(sequence, keys.begin, key_head) : nullptr;
    buffered_count_ = gradient_ && is_buffered ? keys.size() : 0;
    if (has_sums) {
      copy_rows(rows_, layout_.row_stride(), buffer_, buffer_stride_);
    }
  }
  void end_tile() const { copy_rows(buffer_, buffer_stride_, rows_, layout_.row_stride()); }

  // sums[first_row + key] (+)= the sum over the queries of weights[key, query] * query_rows[query]
  void add_block(const ScoreBlock& block, Index first_row, const float* weights, const HeadMatrix& query_rows,
                 bool accumulate, float* pair_buffer) const {
    if (!gradient_) {
      return;
    }
    const OutputMatrix sums{buffered_count_ > 0 ? buffer_ : rows_,
                            buffered_count_ > 0 ? buffer_stride_ : layout_.row_stride(),
                            {},
                            accumulate};
    block.for_each_key_strip([&](Range keys, Range queries) {
      query_rows.sum_weighted_rows({weights + keys.begin * score_stride + queries.begin, score_stride, 1},
                                   keys.size(), queries, sums.slice_from(first_row + keys.begin, 0),
                                   pair_buffer);
    });
  }

 private:
  void copy_rows(const float* source, Index source_stride, float* destination, Index stride) const {
    for (Index row = 0; row < buffered_count_; ++row) {
      copy_floats(source + row * source_stride, destination + row * stride, layout_.size);
    }
  }

  Out gradient_;
  const HeadLayout& layout_;
  Index buffer_stride_;
  float* buffer_;
  float* rows_ = nullptr;
  Index buffered_count_ = 0;
};

// Computes the gradients of one tile at a time, in the scratch memory of one thread.
class AttentionGradientWorker {
 public:
  AttentionGradientWorker(const AttentionProblem& problem, const AttentionGradientOperands& operands,
                          ScratchAllocator& allocator)
      : problem_(problem),
        operands_(operands),
        scaled_queries_(allocator, max_block_query_count, problem.query_layout.size, problem.is_paired,
                        HeadMatrix::transposed),
        queries_(allocator, max_block_query_count, problem.query_layout.size, problem.is_paired,
                 HeadMatrix::right),
        upstream_(allocator, max_block_query_count, problem.value_layout.size, problem.is_paired,
                  HeadMatrix::right | HeadMatrix::transposed),
        keys_(allocator, backward_key_chunk_size, problem.key_layout.size, problem.is_paired,
              HeadMatrix::left | HeadMatrix::right),
        values_(allocator, backward_key_chunk_size, problem.value_layout.size, problem.is_paired,
                HeadMatrix::left),
        key_sums_(allocator, operands.key_gradient, problem.key_layout),
        value_sums_(allocator, operands.value_gradient, problem.value_layout),
        weights_(allocate_scores(allocator, backward_key_block_size)),
        score_gradients_(allocate_scores(allocator, backward_key_block_size)),
        pair_buffer_(allocate_scores(allocator, problem.is_paired ? backward_key_block_size : 0)),
        maxima_(allocator.allocate_floats(max_block_query_count)),
        factors_(allocator.allocate_floats(max_block_query_count)),
        offsets_(allocator.allocate_floats(max_block_query_count)) {}

  // `keys` begins at an even index, and has at most `backward_key_chunk_size` elements.
  void run_tile(const Context& context, Index sequence, Index key_head, Range query_blocks, Range keys) {
    const Partition blocks = partition_queries(problem_.query_layout.get_length(sequence));
    load_keys(sequence, key_head, keys);
    for (KeyRowSums* sums : {&key_sums_, &value_sums_}) {
      sums->begin_tile(sequence, key_head, keys, query_blocks.size() * problem_.group_size > 1,
                       query_blocks.end < blocks.chunk_count());
    }
    for (Index index = query_blocks.end - 1; index >= query_blocks.begin; --index) {
      for (Index member = 0; member < problem_.group_size; ++member) {
        const ScoreBlock strip(problem_, sequence, key_head * problem_.group_size + member, blocks[index],
                               keys);
        if (strip.keys.size() == 0 && keys.begin > 0) {
          break;
        }
        load_queries(strip);
        const bool is_first_visit = index == blocks.chunk_count() - 1 && member == 0;
        const auto key_blocks = Partition::create_with_max_chunk_size(
            strip.keys.size(), backward_key_block_size, query_strip_size);
        for (Index chunk = 0; chunk < key_blocks.chunk_count(); ++chunk) {
          const Range rows = key_blocks[chunk];
          const ScoreBlock block(problem_, sequence, strip.head, strip.queries,
                                 {keys.begin + rows.begin, keys.begin + rows.end});
          compute_score_gradients(context, block, rows.begin);
          accumulate_gradients(block, rows.begin, !is_first_visit);
        }
      }
    }
    key_sums_.end_tile();
    value_sums_.end_tile();
  }

 private:
  // The values take the factor `scale` of dS.
  void load_keys(Index sequence, Index key_head, Range keys) {
    const HeadLayout& key_layout = problem_.key_layout;
    const HeadLayout& value_layout = problem_.value_layout;
    keys_.load_rows(problem_.key.data() + key_layout.get_offset(sequence, keys.begin, key_head),
                    key_layout.row_stride(), keys.size());
    values_.load_rows(problem_.value.data() + value_layout.get_offset(sequence, keys.begin, key_head),
                      value_layout.row_stride(), keys.size(), problem_.scale);
  }

  // The upstream gradients take the normalization of P and the factor of dropout.
  void load_queries(const ScoreBlock& block) {
    const HeadLayout& layout = problem_.query_layout;
    const Index count = block.queries.size();
    const float* queries =
        problem_.query.data() + layout.get_offset(block.sequence, block.queries.begin, block.head);
    scaled_queries_.load_rows(queries, layout.row_stride(), count, get_score_factor(problem_));
    queries_.load_rows(queries, layout.row_stride(), count);

    const float* maxima = operands_.statistics.data() +
                          problem_.get_statistics_offset(block.sequence, block.head) + block.queries.begin;
    const float* reciprocals = maxima + layout.get_length(block.sequence);
    const Index offset = problem_.output_layout.get_offset(block.sequence, block.queries.begin, block.head);
    const Index stride = problem_.output_layout.row_stride();
    const Index size = problem_.output_layout.size;
    const float* upstream = operands_.upstream.data() + offset;
    const float* y = operands_.y.data() + offset;
    for (Index query = 0; query < count; ++query) {
      offsets_[query] = dot_product(upstream + query * stride, y + query * stride, size);
    }
    const Vector dropout_factor(1 / (1 - problem_.dropout_rate));
    for_each_vector(count, [&](Index query, auto access) FASTNN_INLINE_LAMBDA {
      const Vector reciprocal = access.load(reciprocals + query);
      FullAccess::store(maxima_ + query, access.load(maxima + query));
      FullAccess::store(factors_ + query, reciprocal * dropout_factor);
      FullAccess::store(offsets_ + query,
                        access.load(offsets_ + query) * reciprocal * Vector(problem_.scale));
    });
    upstream_.load_rows(upstream, stride, count, 1, factors_);
  }

  // `first_row` is the index of the block's first key in `keys_` and `values_`.
  void compute_score_gradients(const Context& context, const ScoreBlock& block, Index first_row) {
    block.compute_products(keys_, first_row, scaled_queries_, weights_);
    block.mask_scores(problem_.mask, weights_);
    block.compute_products(values_, first_row, upstream_, score_gradients_);
    if (problem_.dropout_rate > 0) {
      differentiate_softmax(block, WeightDropout(problem_, context, block));
    } else {
      differentiate_softmax(block, NoWeightDropout());
    }
  }

  template <class Dropout>
  void differentiate_softmax(const ScoreBlock& block, const Dropout dropout) {
    for (Index query = 0; query < block.queries.size(); query += lanes) {
      float* const scores = weights_ + query;
      float* const gradients = score_gradients_ + query;
      const Vector maximum = FullAccess::load(maxima_ + query);
      const Vector offset = FullAccess::load(offsets_ + query);
      for_each_key_group(block.count_strip_keys(query), [&](Index key, auto& weights) FASTNN_INLINE_LAMBDA {
        weights.compute_exponentials(scores + key * score_stride, maximum);
        weights.for_each_key([&](Vector weight, int index) FASTNN_INLINE_LAMBDA {
          const Index row = (key + index) * score_stride;
          const Vector weight_gradient =
              dropout.drop_values(key + index, query, FullAccess::load(gradients + row));
          FullAccess::store(gradients + row,
                            zero_where(weight == Vector(0.0F), weight * (weight_gradient - offset)));
          FullAccess::store(scores + row, dropout.drop_values(key + index, query, weight));
        });
      });
    }
  }

  void accumulate_gradients(const ScoreBlock& block, Index first_row, bool has_key_sums) {
    value_sums_.add_block(block, first_row, weights_, upstream_, has_key_sums, pair_buffer_);
    key_sums_.add_block(block, first_row, score_gradients_, queries_, has_key_sums, pair_buffer_);
    if (operands_.query_gradient) {
      const HeadLayout& layout = problem_.query_layout;
      float* const destination = operands_.query_gradient.data() +
                                 layout.get_offset(block.sequence, block.queries.begin, block.head);
      block.for_each_query_strip([&](Range queries, Index key_count) {
        keys_.sum_weighted_rows({score_gradients_ + queries.begin, 1, score_stride}, queries.size(),
                                {first_row, first_row + key_count},
                                {destination + queries.begin * layout.row_stride(),
                                 layout.row_stride(),
                                 {},
                                 block.keys.begin > 0},
                                pair_buffer_);
      });
    }
  }

  const AttentionProblem& problem_;
  const AttentionGradientOperands& operands_;
  HeadMatrix scaled_queries_;
  HeadMatrix queries_;
  HeadMatrix upstream_;
  HeadMatrix keys_;
  HeadMatrix values_;
  KeyRowSums key_sums_;
  KeyRowSums value_sums_;
  float* weights_;
  float* score_gradients_;
  float* pair_buffer_;
  float* maxima_;
  float* factors_;
  float* offsets_;  // upstream . y for each query, with the factors of `score_gradients_`
};

class AttentionGradientKernel {
 public:
  explicit AttentionGradientKernel(Call& call) : problem_(call), operands_(call, problem_) {
    const AttentionSchedule schedule(call, problem_,
                                     3 * problem_.key_layout.size + 2 * problem_.value_layout.size);
    thread_count_ = schedule.thread_count;
    for (const HeadGroup& group : schedule.groups) {
      add_tasks(group);
    }
    ScratchAllocator allocator;
    const AttentionGradientWorker worker(problem_, operands_, allocator);
    call.reserve_scratch(allocator.size());
  }

  void operator()(Context& context) const {
    for (const std::vector<Task>& tasks : phases_) {
      context.team.parallel_for(std::ssize(tasks), thread_count_, [&](Index index, float* scratch) {
        run_task(context, tasks[index], scratch);
      });
    }
  }

 private:
  struct Task {
    Index sequence;
    Range key_heads;
    Range query_blocks;
    Range keys;
  };

  void add_tasks(const HeadGroup& group) {
    const Partition blocks = partition_queries(problem_.query_layout.get_length(group.sequence));
    // On average, a phase has half as many tiles as a side of the grid.
    const Partition rows(blocks.chunk_count(), 2 * group.split_count - 1);
    const Partition columns(problem_.key_layout.get_length(group.sequence), rows.chunk_count(),
                            query_strip_size);
    phases_.resize(std::max(std::ssize(phases_), rows.chunk_count() + columns.chunk_count() - 1));
    for (Index row = 0; row < rows.chunk_count(); ++row) {
      const Index key_limit = blocks[rows[row].end - 1].end + problem_.get_diagonal(group.sequence);
      for (Index column = 0; column < columns.chunk_count(); ++column) {
        if (column == 0 || columns[column].begin < key_limit) {
          phases_[rows.chunk_count() - 1 - row + column].push_back(
              {group.sequence, group.key_heads, rows[row], columns[column]});
        }
      }
    }
  }

  void run_task(const Context& context, const Task& task, float* scratch) const {
    ScratchAllocator allocator(scratch);
    AttentionGradientWorker worker(problem_, operands_, allocator);
    const auto chunks =
        Partition::create_with_max_chunk_size(task.keys.size(), backward_key_chunk_size, query_strip_size);
    for (Index key_head = task.key_heads.begin; key_head < task.key_heads.end; ++key_head) {
      for (Index chunk = 0; chunk < chunks.chunk_count(); ++chunk) {
        worker.run_tile(context, task.sequence, key_head, task.query_blocks,
                        {task.keys.begin + chunks[chunk].begin, task.keys.begin + chunks[chunk].end});
      }
    }
  }

  AttentionProblem problem_;
  AttentionGradientOperands operands_;
  std::vector<std::vector<Task>> phases_;
  int thread_count_ = 1;
};

}  // namespace

void add_attention_gradient_kernels(Registry& registry) {
  registry["attention_gradient"] = create_kernel<AttentionGradientKernel>;
}

}  // namespace fastnn::FASTNN_ISA
