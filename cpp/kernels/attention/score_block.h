// A block of attention scores. It is stored with a row for each key, so that each lane of a vector belongs to
// one query and the softmax needs no reduction across lanes.
#pragma once

#include "kernels/attention/head_matrix.h"
#include "kernels/attention/problem.h"

namespace fastnn::FASTNN_ISA {

// This is the depth of the GEMMs of the key and value gradients, and one panel on AVX-512.
constexpr Index max_block_query_count = 64;
constexpr Index score_stride = round_up_to_odd_cache_lines(max_block_query_count);
// The causal triangle is approximated by steps of this many queries.
constexpr Index query_strip_size = 16;
static_assert(query_strip_size % panel_width == 0 || max_block_query_count <= panel_width,
              "a strip must begin at a panel, or have no later panel");

// Returns the blocks of a sequence's queries. They depend only on `length`.
inline Partition partition_queries(Index length) {
  return Partition::create_with_max_chunk_size(length, max_block_query_count, query_strip_size);
}

// The arguments and results of the methods are relative to the beginning of `queries` and `keys`.
class ScoreBlock {
 public:
  // Omits the keys at the end of `key_range` that no query of the block may attend to.
  ScoreBlock(const AttentionProblem& problem, Index sequence, Index head, Range queries, Range key_range)
      : sequence(sequence),
        head(head),
        queries(queries),
        keys(key_range),
        diagonal_(problem.get_diagonal(sequence) + queries.begin - keys.begin) {
    keys.end = keys.begin + count_strip_keys(queries.size() - 1);
  }

  Index sequence;
  Index head;
  Range queries;
  Range keys;

  // Returns the number of scores that are computed for each query in the strip of `query`.
  Index count_strip_keys(Index query) const {
    const Index strip_end = std::min(round_up(query + 1, query_strip_size), queries.size());
    return std::clamp<Index>(strip_end + diagonal_, 0, keys.size());
  }

  // Covers the computed scores with calls of body(range of queries, key count).
  template <class Body>
  FASTNN_INLINE void for_each_query_strip(const Body& body) const {
    for (Index first = 0; first < queries.size();) {
      const Index key_count = count_strip_keys(first);
      const Index end = key_count == keys.size() ? queries.size() : first + query_strip_size;
      body(Range{first, end}, key_count);
      first = end;
    }
  }

  // Covers the computed scores with calls of body(range of keys, range of queries).
  template <class Body>
  FASTNN_INLINE void for_each_key_strip(const Body& body) const {
    for (Index query = 0, first = 0; first < keys.size(); query += query_strip_size) {
      const Index end = count_strip_keys(query);
      if (end > first) {
        body(Range{first, end}, Range{query, queries.size()});
      }
      first = end;
    }
  }

  // products[key, query] = key_rows[first_row + key] . query_rows[query]
  void compute_products(const HeadMatrix& key_rows, Index first_row, const HeadMatrix& query_rows,
                        float* products) const;

  // Sets the scores that "causal" or "mask" forbids to -infinity.
  void mask_scores(const AttentionMask& mask, float* scores) const;

 private:
  void mask_future_keys(float* scores) const;
  void apply_key_mask(const AttentionMask& mask, float* scores) const;
  void apply_query_mask(const AttentionMask& mask, float* scores) const;

  Index diagonal_;
};

// Returns a buffer for the scores of `key_count` keys, which is even, or for their bfloat16 pairs.
inline float* allocate_scores(ScratchAllocator& allocator, Index key_count) {
  return allocator.allocate_floats(key_count * score_stride);
}

}  // namespace fastnn::FASTNN_ISA
