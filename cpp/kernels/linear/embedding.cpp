// y[i] = weight[tokens[i]], and the weight gradient: for each token, the sum of its upstream rows.
//
// weight is (vocabulary, size) and y is (tokens, size), both row-major. With "scales", y has one row per
// sequence: the sum of scales[i] * weight[tokens[i]]. Gradients are not accumulated, but the optional input
// "addend", which may alias the output, is added to the weight gradient.
#include <bit>
#include <numeric>

#include "base/buffer.h"
#include "kernels/common/axes.h"
#include "kernels/common/row_prefetch.h"
#include "kernels/optimizer/update.h"
#include "kernels/registry.h"
#include "simd/row_operations.h"

namespace fastnn::FASTNN_ISA {
namespace {

double estimate_lookup_cycles(In weight) {
  return 10 + 3.0 * static_cast<double>(ceil_div(weight.column_count(), lanes)) +
         estimate_row_miss_cycles(weight.row_count(), weight.column_count());
}

// Reads the rows `tokens` of `weight` in order.
class RowLookup {
 public:
  RowLookup(IndicesIn tokens, In weight)
      : tokens_(tokens.data()),
        last_position_(tokens.size() - 1),
        weight_(weight.data()),
        row_count_(weight.row_count()),
        column_count_(weight.column_count()),
        prefetch_distance_(choose_row_prefetch_distance(column_count_)) {}

  // Returns the row of the token at `position`, and prefetches a later one.
  FASTNN_INLINE const float* read_row(Index position) const {
    prefetch_row(get_row(std::min(position + prefetch_distance_, last_position_)), column_count_);
    return get_row(position);
  }

 private:
  FASTNN_INLINE const float* get_row(Index position) const {
    return weight_ + validate_index(tokens_[position], row_count_, "tokens") * column_count_;
  }

  const std::int32_t* tokens_;
  Index last_position_;
  const float* weight_;
  Index row_count_;
  Index column_count_;
  Index prefetch_distance_;
};

void validate_scales(const Call& call, In scales) {
  call.require(scales.column_count() == 1, "'scales' has shape ", scales.shape(),
               ", expected a last axis of size 1 (one scale per token)");
}

Kernel create_embedding_kernel(Call& call) {
  const IndicesIn tokens = call.input<std::int32_t>("tokens");
  const In weight = call.input("weight");
  const Index size = weight.column_count();
  const Out y = call.output("y", checked_multiply(tokens.size(), size));
  const ParallelRange parallel_range =
      call.create_parallel_range(tokens.size(), estimate_lookup_cycles(weight));
  return [=](Context& context) {
    parallel_range.run(context, [&](Range range, float*) {
      const RowLookup lookup(tokens, weight);
      for (Index index = range.begin; index < range.end; ++index) {
        copy_floats(lookup.read_row(index), y.data() + index * size, size);
      }
    });
  };
}

Kernel create_embedding_sums_kernel(Call& call) {
  const In scales = call.input("scales");
  const Axes axes(call, scales, "scales");
  const IndicesIn tokens = call.input<std::int32_t>("tokens", scales.size());
  validate_scales(call, scales);
  const In weight = call.input("weight");
  const Index size = weight.column_count();
  const Out y = call.output("y", checked_multiply(axes.outer, size));
  const double tokens_per_sequence = static_cast<double>(tokens.size()) / static_cast<double>(axes.outer);
  const ParallelRange parallel_range =
      call.create_parallel_range(axes.outer, tokens_per_sequence * estimate_lookup_cycles(weight));
  return [=](Context& context) {
    parallel_range.run(context, [&](Range rows, float*) {
      const RowLookup lookup(tokens, weight);
      for (Index row = rows.begin; row < rows.end; ++row) {
        zero_floats(y.data() + row * size, size);
        for (Index index = axes.get_start(row); index < axes.get_start(row + 1); ++index) {
          add_scaled(lookup.read_row(index), scales.data()[index], y.data() + row * size, size);
        }
      }
    });
  };
}

// y[i] = weight[tokens[i]] . x[sequence of i]. tokens is (sequences, length, 1), and may be ragged.
Kernel create_embedding_dots_kernel(Call& call) {
  const IndicesIn tokens = call.input<std::int32_t>("tokens");
  const Axes axes(call, tokens, "tokens");
  call.require(axes.inner == 1, "'tokens' has shape ", tokens.shape(), ", expected a last axis of size 1");
  const In weight = call.input("weight");
  const Index size = weight.column_count();
  const In x = call.input("x", checked_multiply(axes.outer, size));
  const Out y = call.output("y", tokens.size());
  const ParallelRange parallel_range =
      call.create_parallel_range(tokens.size(), estimate_lookup_cycles(weight));
  return [=](Context& context) {
    parallel_range.run(context, [&](Range range, float*) {
      const RowLookup lookup(tokens, weight);
      axes.for_each_segment(range, [&](Index sequence, Range steps) FASTNN_INLINE_LAMBDA {
        const Index first = axes.get_start(sequence);
        for (Index index = first + steps.begin; index < first + steps.end; ++index) {
          y.data()[index] = dot_product(lookup.read_row(index), x.data() + sequence * size, size);
        }
      });
    });
  };
}

// The gradient is computed in cache one block of rows at a time and passed to the sink, so it is never
// materialized. First, each chunk of token positions is counting-sorted by block. A block then accumulates
// its positions in their original order, so the result is independent of the blocks and chunks.
class EmbeddingGradient {
 public:
  explicit EmbeddingGradient(Call& call)
      : tokens_(call.input<std::int32_t>("tokens")),
        upstream_(call.input("upstream")),
        scales_(call.optional_input("scales", tokens_.size())),
        vocabulary_size_(call.get_integer("vocabulary", 1)),
        embedding_size_(upstream_.column_count()),
        addend_(call.optional_input("addend", checked_multiply(vocabulary_size_, embedding_size_))),
        sink_(call, "weight", checked_multiply(vocabulary_size_, embedding_size_)),
        token_chunks_(call.create_parallel_range(tokens_.size(), 8)) {
    const Index row_count = scales_ ? index_sequences(call) : tokens_.size();
    validate_sink(call, static_cast<bool>(sink_), "weight");
    call.require(upstream_.row_count() == row_count, "'upstream' has ", upstream_.row_count(),
                 " rows, expected ", row_count, ", one per ", scales_ ? "sequence" : "element",
                 " of 'tokens'");
    call.require(tokens_.size() < Index{1} << 31, "'tokens' has ", tokens_.size(),
                 " elements, expected fewer than 2**31");
    const double accumulation_cycles =
        4.0 * static_cast<double>(checked_multiply(tokens_.size(), embedding_size_)) / lanes;
    const double sink_cycles =
        sink_.cycles_per_item() * static_cast<double>(vocabulary_size_ * embedding_size_);
    thread_count_ = call.request_threads(accumulation_cycles + sink_cycles);
    // Token frequencies are skewed, so if accumulation dominates, wide rows are partitioned first. Large
    // blocks then read upstream in longer streams; otherwise small blocks stay in L1 for the sink.
    const bool is_accumulation_bound = accumulation_cycles > sink_cycles;
    columns_ = Partition(embedding_size_, is_accumulation_bound ? thread_count_ : 1, 4 * cache_line_floats);
    const Index max_block_rows =
        std::min((is_accumulation_bound ? 65536 : 2048) / columns_.max_chunk_size(),
                 vocabulary_size_ * columns_.chunk_count() / (thread_count_ > 1 ? 2 * thread_count_ : 1));
    log2_block_rows_ = static_cast<Index>(std::bit_width(static_cast<std::uint64_t>(max_block_rows / 2)));
    block_count_ = ceil_div(vocabulary_size_, Index{1} << log2_block_rows_);
    block_groups_ = Partition(block_count_, Index{16} * thread_count_);
    call.reserve_shared(tokens_.size() +
                        checked_multiply(token_chunks_.partition.chunk_count(), block_count_ + 2));
    call.reserve_scratch(columns_.max_chunk_size() << log2_block_rows_);
  }

  void operator()(Context& context) const {
    context.team.parallel_for(token_chunks_.partition.chunk_count(), token_chunks_.thread_count,
                              [&](Index chunk, float*) { sort_chunk(context, chunk); });
    context.team.parallel_for(
        block_groups_.chunk_count() * columns_.chunk_count(), thread_count_, [&](Index task, float* sums) {
          const Range blocks = block_groups_[task % block_groups_.chunk_count()];
          for (Index block = blocks.begin; block < blocks.end; ++block) {
            run_block(context, block, columns_[task / block_groups_.chunk_count()], sums);
          }
        });
  }

 private:
  Index index_sequences(const Call& call) {
    const Axes axes(call, scales_, "scales");
    validate_scales(call, scales_);
    for (Index row = 0; row < axes.outer; ++row) {
      sequence_indices_.insert(sequence_indices_.end(), axes.get_length(row), static_cast<std::int32_t>(row));
    }
    return axes.outer;
  }

  Index get_upstream_row(Index position) const { return scales_ ? sequence_indices_[position] : position; }

  static std::int32_t* get_sorted_positions(const Context& context) {
    return reinterpret_cast<std::int32_t*>(context.shared);
  }

  // Returns the index in the sorted positions at which each block of `chunk` begins, followed by the end
  // index.
  std::int32_t* get_block_starts(const Context& context, Index chunk) const {
    return get_sorted_positions(context) + tokens_.size() + chunk * (block_count_ + 2);
  }

  void sort_chunk(const Context& context, Index chunk) const {
    const Range positions = token_chunks_.partition[chunk];
    const std::int32_t* tokens = tokens_.data();
    std::int32_t* const start = get_block_starts(context, chunk);
    std::fill_n(start, block_count_ + 2, 0);
    start[0] = static_cast<std::int32_t>(positions.begin);
    for (Index index = positions.begin; index < positions.end; ++index) {
      ++start[(validate_index(tokens[index], vocabulary_size_, "tokens") >> log2_block_rows_) + 2];
    }
    std::partial_sum(start, start + block_count_ + 2, start);
    for (Index index = positions.begin; index < positions.end; ++index) {
      get_sorted_positions(context)[start[(Index{tokens[index]} >> log2_block_rows_) + 1]++] =
          static_cast<std::int32_t>(index);
    }
  }

  void run_block(Context& context, Index block, Range columns, float* sums) const {
    const Index first = block << log2_block_rows_;
    const Index row_count = std::min(Index{1} << log2_block_rows_, vocabulary_size_ - first);
    const Index width = columns.size();
    constexpr Index prefetch_distance = 6;  // in rows of upstream, which is usually in cache
    const float* upstream = upstream_.data() + columns.begin;
    const std::int32_t* positions = get_sorted_positions(context);
    zero_floats(sums, row_count * width);
    for (Index chunk = 0; chunk < token_chunks_.partition.chunk_count(); ++chunk) {
      const std::int32_t* start = get_block_starts(context, chunk) + block;
      for (Index index = start[0]; index < start[1]; ++index) {
        const Index prefetch_position =
            positions[std::min(index + prefetch_distance, token_chunks_.partition[chunk].end - 1)];
        prefetch_row(upstream + get_upstream_row(prefetch_position) * embedding_size_, width);
        __builtin_prefetch(tokens_.data() + prefetch_position);
        const float* source = upstream + get_upstream_row(positions[index]) * embedding_size_;
        float* destination = sums + (tokens_.data()[positions[index]] - first) * width;
        add_scaled(source, scales_ ? scales_.data()[positions[index]] : 1.0F, destination, width);
      }
    }
    const Index offset = first * embedding_size_ + columns.begin;
    for (Index row = 0; addend_ && row < row_count; ++row) {
      add_scaled(addend_.data() + offset + row * embedding_size_, 1.0F, sums + row * width, width);
    }
    sink_.apply_gradient(context, {sums, offset, width, row_count, width, embedding_size_});
  }

  IndicesIn tokens_;
  In upstream_;
  In scales_;
  std::vector<std::int32_t> sequence_indices_;  // of each token; empty without "scales"
  Index vocabulary_size_;
  Index embedding_size_;
  In addend_;
  GradientSink sink_;
  ParallelRange token_chunks_;
  int thread_count_ = 1;
  Partition columns_;
  Index log2_block_rows_ = 0;  // base-2 logarithm of the rows per block
  Index block_count_ = 0;
  Partition block_groups_;  // one range of blocks per task
};

}  // namespace

void add_embedding_kernels(Registry& registry) {
  registry["embedding"] = create_embedding_kernel;
  registry["embedding_sums"] = create_embedding_sums_kernel;
  registry["embedding_dots"] = create_embedding_dots_kernel;
  registry["embedding_gradient"] = create_kernel<EmbeddingGradient>;
}

}  // namespace fastnn::FASTNN_ISA
