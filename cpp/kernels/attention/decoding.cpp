// Causal attention of new time steps to a KV cache, and the append to that cache.
//
//   key_cache[n, g, lengths[n] + t] = key[n, t, g], and likewise for the values
//   y[n, t, h] = softmax(scale * key_cache[n, g, :end] @ query[n, t, h]) @ value_cache[n, g, :end]
//
// where end = lengths[n] + t + 1, and g is the key-value head of query head h. The caches are (rows,
// key-value heads, capacity, size), and are updated in place. query, key, value and y are (rows, steps, heads
// * size), and may be ragged. `lengths` is data, so one binding serves every step until the capacity changes.
#include "base/buffer.h"
#include "kernels/common/axes.h"
#include "kernels/registry.h"
#include "simd/math.h"

namespace fastnn::FASTNN_ISA {
namespace {

// The keys or the values: their cache, and those of the new time steps.
struct CacheOperand {
  CacheOperand(const Call& call, const std::string& name) : cache(call.get_state(name + "_cache")) {
    call.require(cache.shape().size() == 4, "'", name, "_cache' has shape ", cache.shape(),
                 ", expected (rows, heads, capacity, size)");
    head_count = cache.shape()[1];
    capacity = cache.shape()[2];
    size = cache.shape()[3];
    steps = call.input(name);
  }

  float* get_head(Index row, Index head) const {
    return cache.data() + (row * head_count + head) * capacity * size;
  }

  Out cache;
  In steps;
  Index head_count;
  Index capacity;
  Index size;
};

class CacheAppender {
 public:
  explicit CacheAppender(Call& call)
      : keys(call, "key"),
        values(call, "value"),
        axes(call, keys.steps, "key"),
        lengths(call.input<std::int32_t>("lengths", axes.outer)) {
    for (const CacheOperand* operand : {&keys, &values}) {
      const Shape expected{axes.outer, keys.head_count, keys.capacity, operand->size};
      call.require(operand->cache.shape() == expected, "a cache has shape ", operand->cache.shape(),
                   ", expected ", expected);
      const Index expected_size = checked_multiply(axes.row_count(), keys.head_count * operand->size);
      call.require(operand->steps.size() == expected_size, "'key' or 'value' has ", operand->steps.size(),
                   " elements, expected ", expected_size);
    }
    parallel_range_ = call.create_parallel_range(
        axes.row_count(), estimate_copy_cycles(keys.head_count * (keys.size + values.size)));
  }

  void operator()(Context& context) const {
    for (Index row = 0; row < axes.outer; ++row) {
      validate_index(lengths.data()[row], keys.capacity - axes.get_length(row) + 1, "lengths");
    }
    parallel_range_.run(context, [&](Range tokens, float*) {
      axes.for_each_segment(tokens, [&](Index row, Range steps) {
        append_steps(keys, row, steps);
        append_steps(values, row, steps);
      });
    });
  }

  CacheOperand keys;
  CacheOperand values;
  Axes axes;
  IndicesIn lengths;

 private:
  void append_steps(const CacheOperand& operand, Index row, Range steps) const {
    for (Index step = steps.begin; step < steps.end; ++step) {
      const float* source =
          operand.steps.data() + (axes.get_start(row) + step) * operand.head_count * operand.size;
      for (Index head = 0; head < operand.head_count; ++head) {
        copy_floats(source + head * operand.size,
                    operand.get_head(row, head) + (lengths.data()[row] + step) * operand.size, operand.size);
      }
    }
  }

  ParallelRange parallel_range_;
};

// Returns the dot products of `query` with `lanes` consecutive keys. Lanes from `key_count` on repeat the
// last.
FASTNN_INLINE Vector score_cached_keys(const float* query, const float* keys, Index key_count, Index size) {
  std::array<Vector, lanes> sums;
  sums.fill(Vector(0.0F));
  for_each_vector(size, [&](Index column, auto access) FASTNN_INLINE_LAMBDA {
    const Vector factor = access.load(query + column);
#pragma GCC unroll 16
    for (Index lane = 0; lane < lanes; ++lane) {
      const float* key = keys + std::min(lane, key_count - 1) * size;
      sums[lane] = xsimd::fma(factor, access.load(key + column), sums[lane]);
    }
  });
  return xsimd::haddp(sums.data());
}

// sums = correction * sums + weights @ values, for `vector_count` vectors of columns.
template <Index vector_count, class Access>
FASTNN_INLINE void accumulate_value_columns(const float* weights, Index key_count, const float* values,
                                            Index size, float correction, float* sums, Access access) {
  std::array<Vector, vector_count> totals;
#pragma GCC unroll 8
  for (Index index = 0; index < vector_count; ++index) {
    totals[index] = access.load(sums + index * lanes) * correction;
  }
  for (Index key = 0; key < key_count; ++key, values += size) {
    const Vector weight(weights[key]);
#pragma GCC unroll 8
    for (Index index = 0; index < vector_count; ++index) {
      totals[index] = xsimd::fma(weight, access.load(values + index * lanes), totals[index]);
    }
  }
#pragma GCC unroll 8
  for (Index index = 0; index < vector_count; ++index) {
    access.store(sums + index * lanes, totals[index]);
  }
}

// The same for the columns from `column` on, in the widest groups that remain. Eight vectors hide the FMA
// latency.
template <Index vector_count = 8>
FASTNN_INLINE void accumulate_cached_values(const float* weights, Index key_count, const float* values,
                                            Index size, float correction, float* sums, Index column = 0) {
  for (; column + vector_count * lanes <= size; column += vector_count * lanes) {
    accumulate_value_columns<vector_count>(weights, key_count, values + column, size, correction,
                                           sums + column, FullAccess{});
  }
  if constexpr (vector_count > 1) {
    accumulate_cached_values<vector_count / 2>(weights, key_count, values, size, correction, sums, column);
  } else if (column < size) {
    accumulate_value_columns<1>(weights, key_count, values + column, size, correction, sums + column,
                                MaskedAccess(size - column));
  }
}

// A task takes a tile of the queries that share a key-value head, and reads each block of the cache once for
// all of them, with an online softmax. If there are few tiles, the keys are also split among tasks.
class CachedAttention {
 public:
  explicit CachedAttention(Call& call)
      : cache_(call), query_(call.input("query")), scale_(call.get_float("scale")) {
    const Index token_count = cache_.axes.row_count();
    const Index key_head_count = cache_.keys.head_count;
    group_size_ = query_.size() / cache_.keys.steps.size();
    call.require(group_size_ * cache_.keys.steps.size() == query_.size(), "'query' has ", query_.size(),
                 " elements, expected a multiple of the ", cache_.keys.steps.size(), " of 'key'");
    const Index query_count = token_count * key_head_count * group_size_;
    y_ = call.output("y", checked_multiply(query_count, cache_.values.size));
    for (Index row = 0; row < cache_.axes.outer; ++row) {
      const Partition chunks =
          Partition::create_with_max_chunk_size(cache_.axes.get_length(row) * group_size_, max_tile_size);
      for (Index head = 0; head < key_head_count; ++head) {
        for (Index chunk = 0; chunk < chunks.chunk_count(); ++chunk) {
          tiles_.push_back({row, head, chunks[chunk]});
        }
      }
    }
    max_split_count_ = ceil_div(min_task_count, std::ssize(tiles_));
    tile_sums_size_ = max_tile_size * round_up(cache_.values.size, cache_line_floats);
    partial_size_ = tile_sums_size_ + 2 * max_tile_size;
    call.reserve_scratch(max_tile_size * block_size + partial_size_);
    if (max_split_count_ > 1) {
      partials_offset_ = call.reserve_shared(std::ssize(tiles_) * max_split_count_ * partial_size_);
    }
    // A cache is between half full and full.
    const double multiply_adds =
        0.75 * static_cast<double>(cache_.keys.capacity) * static_cast<double>(query_.size() + y_.size());
    call.requirements.flops = 2 * multiply_adds;
    thread_count_ = call.request_threads(multiply_adds / lanes);
  }

  void operator()(Context& context) const {
    cache_(context);
    const Index tile_count = std::ssize(tiles_);
    const Index max_length =
        *std::max_element(cache_.lengths.data(), cache_.lengths.data() + cache_.axes.outer);
    const Index split_count = std::clamp<Index>(max_length / min_split_length, 1, max_split_count_);
    const auto get_partial = [&](Index task) {
      return create_partial(context.shared + partials_offset_ + task * partial_size_);
    };
    context.team.parallel_for(tile_count * split_count, thread_count_, [&](Index task, float* scratch) {
      const Tile& tile = tiles_[task / split_count];
      const Partial partial =
          split_count > 1 ? get_partial(task) : create_partial(scratch + max_tile_size * block_size);
      const Partition splits(get_key_end(tile, tile.queries.size() - 1), split_count, block_size);
      attend_to_keys(tile, splits[task % split_count], scratch, partial);
      if (split_count == 1) {
        store_outputs(tile, partial);
      }
    });
    for (Index index = 0; split_count > 1 && index < tile_count; ++index) {
      for (Index split = 1; split < split_count; ++split) {
        merge_partials(tiles_[index], get_partial(index * split_count + split),
                       get_partial(index * split_count));
      }
      store_outputs(tiles_[index], get_partial(index * split_count));
    }
  }

 private:
  static constexpr Index max_tile_size = 16;      // queries
  static constexpr Index block_size = 64;         // keys: 16 KB at the head size 64, which stays in L1
  static constexpr Index min_task_count = 16;     // occupies a typical CPU
  static constexpr Index min_split_length = 128;  // keys, which amortize the merge

  // Query i of a row and key-value head is that of time step i / group_size_.
  struct Tile {
    Index row;
    Index head;
    Range queries;
  };

  // The online softmax of each query of a tile, over some keys.
  struct Partial {
    float* sums;  // of the weighted values
    float* maxima;
    float* totals;  // of the weights
  };

  Partial create_partial(float* memory) const {
    return {memory, memory + tile_sums_size_, memory + tile_sums_size_ + max_tile_size};
  }

  Index get_key_end(const Tile& tile, Index index) const {
    return cache_.lengths.data()[tile.row] + (tile.queries.begin + index) / group_size_ + 1;
  }

  // Returns the index of a query among the (tokens, heads) of `query_` and `y_`.
  Index locate_query(const Tile& tile, Index index) const {
    const Index query = tile.queries.begin + index;
    const Index token = cache_.axes.get_start(tile.row) + query / group_size_;
    return (token * cache_.keys.head_count + tile.head) * group_size_ + query % group_size_;
  }

  // Writes the unnormalized weights of `key_count` keys, and returns the factor for the earlier weights.
  float compute_weights(const float* query, const float* keys, Index key_count, float* weights,
                        float& maximum, float& total) const {
    const Index size = cache_.keys.size;
    Vector maxima(maximum);
    for (Index key = 0; key < key_count; key += lanes) {
      const Vector products = key + lanes <= key_count
                                  ? score_cached_keys(query, keys + key * size, lanes, size)
                                  : score_cached_keys(query, keys + key * size, key_count - key, size);
      FullAccess::store(weights + key, products * scale_);
      maxima = xsimd::max(maxima, products * scale_);
    }
    const float new_maximum = xsimd::reduce_max(maxima);
    Vector totals(0.0F);
    for_each_vector(key_count, [&](Index key, auto access) FASTNN_INLINE_LAMBDA {
      const Vector weight = Exponential(FullAccess::load(weights + key) - new_maximum).value();
      FullAccess::store(weights + key, weight);
      totals += access.fill_unused_lanes(weight, 0.0F);
    });
    const float correction = Exponential(Vector(maximum - new_maximum)).value().get(0);
    maximum = new_maximum;
    total = total * correction + xsimd::reduce_add(totals);
    return correction;
  }

  void attend_to_keys(const Tile& tile, Range keys, float* weights, const Partial& partial) const {
    const Index query_count = tile.queries.size();
    const Index key_size = cache_.keys.size;
    const Index value_size = cache_.values.size;
    zero_floats(partial.sums, query_count * value_size);
    std::array<const float*, max_tile_size> queries{};
    std::array<Index, max_tile_size> ends{};
    std::array<float, max_tile_size> corrections{};
    for (Index index = 0; index < query_count; ++index) {
      queries[index] = query_.data() + locate_query(tile, index) * key_size;
      ends[index] = std::min(keys.end, get_key_end(tile, index));
      partial.maxima[index] = std::numeric_limits<float>::lowest();
      partial.totals[index] = 0;
    }
    for (Index first = keys.begin; first < keys.end; first += block_size) {
      const float* key_block = cache_.keys.get_head(tile.row, tile.head) + first * key_size;
      const float* value_block = cache_.values.get_head(tile.row, tile.head) + first * value_size;
      const auto count_keys = [&](Index index) {
        return std::clamp<Index>(ends[index] - first, 0, block_size);
      };
      for (Index index = 0; index < query_count; ++index) {
        corrections[index] =
            compute_weights(queries[index], key_block, count_keys(index), weights + index * block_size,
                            partial.maxima[index], partial.totals[index]);
      }
      for (Index index = 0; index < query_count; ++index) {
        accumulate_cached_values(weights + index * block_size, count_keys(index), value_block, value_size,
                                 corrections[index], partial.sums + index * value_size);
      }
    }
  }

  void merge_partials(const Tile& tile, const Partial& source, const Partial& target) const {
    const Index size = cache_.values.size;
    for (Index index = 0; index < tile.queries.size(); ++index) {
      const float maximum = std::max(source.maxima[index], target.maxima[index]);
      const float weight = Exponential(Vector(source.maxima[index] - maximum)).value().get(0);
      const float correction = Exponential(Vector(target.maxima[index] - maximum)).value().get(0);
      accumulate_cached_values(&weight, 1, source.sums + index * size, size, correction,
                               target.sums + index * size);
      target.maxima[index] = maximum;
      target.totals[index] = target.totals[index] * correction + source.totals[index] * weight;
    }
  }

  void store_outputs(const Tile& tile, const Partial& partial) const {
    const Index size = cache_.values.size;
    for (Index index = 0; index < tile.queries.size(); ++index) {
      const Vector factor(1 / partial.totals[index]);
      float* output = y_.data() + locate_query(tile, index) * size;
      for_each_vector(size, [&](Index column, auto access) {
        access.store(output + column, access.load(partial.sums + index * size + column) * factor);
      });
    }
  }

  CacheAppender cache_;
  In query_;
  Out y_;
  float scale_;
  Index group_size_ = 1;  // query heads for each key-value head
  std::vector<Tile> tiles_;
  Index max_split_count_ = 1;
  Index tile_sums_size_ = 0;
  Index partial_size_ = 0;
  Index partials_offset_ = 0;
  int thread_count_ = 1;
};

}  // namespace

void add_decoding_kernels(Registry& registry) {
  registry["cache_append"] = create_kernel<CacheAppender>;
  registry["cached_attention"] = create_kernel<CachedAttention>;
}

}  // namespace fastnn::FASTNN_ISA
