// The gradient of a (vocabulary, size) table that is only looked up, without its rows of zeros.
//
// Lookup k has the inputs "tokens<k>", "upstream<k>" and optionally "scales<k>", as "embedding_gradient"
// takes them. Each token is a term of its row's sum. Terms are counting-sorted into buckets by a hash of
// their row, and each bucket is then one task, so neither time nor memory depends on the vocabulary. A row's
// terms are added in the order of lookups and positions, and the buckets depend on shapes alone.
#pragma once

#include <span>

#include "kernels/common/axes.h"
#include "kernels/common/row_prefetch.h"

namespace fastnn::FASTNN_ISA {

class RowGradient {
 public:
  // A row that has at least one term.
  struct Row {
    std::int32_t index;
    std::int32_t first_term;
  };

  // Rows whose indices differ only in these low bits are in one bucket, whose task can own a byte of flags.
  static constexpr int shared_index_bits = 3;

  RowGradient(Call& call, Index vocabulary_size);

  Index column_count() const { return column_count_; }
  Index bucket_count() const { return bucket_count_; }
  // The estimated cycles to find and sum all rows.
  double estimate_cycles() const;
  Index term_count() const { return term_count_; }

  // Calls body(bucket, distinct rows, scratch) for each bucket, on up to `thread_count` threads.
  template <class Body>
  void for_each_bucket(Context& context, int thread_count, const Body& body) const {
    context.team.parallel_for(term_chunks_.chunk_count(), sort_thread_count_,
                              [&](Index chunk, float*) { sort_chunk(context, chunk); });
    context.team.parallel_for(bucket_count_, thread_count, [&](Index bucket, float* scratch) {
      body(bucket, group_terms(context, bucket), scratch);
    });
  }

  FASTNN_INLINE void prefetch_first_term(const Context& context, Row row) const {
    prefetch_row(get_terms(context)[row.first_term].upstream, column_count_);
  }

  // Returns the gradient of `row`, which is either in `scratch` or a row of an upstream gradient.
  FASTNN_INLINE const float* sum_terms(const Context& context, Row row, float* scratch) const {
    const Term& term = get_terms(context)[row.first_term];
    const bool is_single = get_next_terms(context)[row.first_term] == no_term && term.scale == 1;
    return is_single ? term.upstream : accumulate_terms(context, row, scratch);
  }

 private:
  struct Lookup {
    IndicesIn tokens;
    In upstream;
    In scales;
    Axes sequences;  // each has one row of `upstream`; unused without `scales`
    Index first_term;
  };

  struct Term {
    const float* upstream;
    float scale;
    std::int32_t row;
  };

  static constexpr std::int32_t no_term = -1;

  void add_lookup(const Call& call, const std::string& suffix);
  template <class Body>
  void for_each_term(Range terms, const Body& body) const;
  Index get_bucket(Index row) const;
  void sort_chunk(const Context& context, Index chunk) const;
  std::span<const Row> group_terms(const Context& context, Index bucket) const;
  const float* accumulate_terms(const Context& context, Row row, float* sums) const;

  Term* get_terms(const Context& context) const {
    return reinterpret_cast<Term*>(context.shared + terms_offset_);
  }
  // For each sorted term, the next one of the same row, or `no_term`.
  std::int32_t* get_next_terms(const Context& context) const {
    return reinterpret_cast<std::int32_t*>(context.shared + next_terms_offset_);
  }
  // The index of the first sorted term of each bucket of `chunk`, followed by the end index.
  std::int32_t* get_bucket_starts(const Context& context, Index chunk) const {
    return reinterpret_cast<std::int32_t*>(context.shared + starts_offset_) + chunk * starts_stride_;
  }

  std::vector<Lookup> lookups_;
  Index vocabulary_size_;
  Index column_count_;
  Index term_count_ = 0;
  Index bucket_count_ = 1;
  Partition term_chunks_;
  int sort_thread_count_ = 1;
  Index starts_stride_ = 0;
  // In `Context::shared`.
  Index terms_offset_ = 0;
  Index next_terms_offset_ = 0;
  Index starts_offset_ = 0;
  Index rows_offset_ = 0;
  Index hash_tables_offset_ = 0;
};

}  // namespace fastnn::FASTNN_ISA
