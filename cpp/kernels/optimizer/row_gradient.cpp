#include "kernels/optimizer/row_gradient.h"

#include <numeric>
#include <utility>

#include "simd/row_operations.h"

namespace fastnn::FASTNN_ISA {
namespace {

// A bucket's hash table is at most a quarter full, which makes most probes end at the first entry.
constexpr Index hash_entries_per_term = 4;

// Maps `key` to [0, count) by the high bits of its product with an odd `multiplier`.
FASTNN_INLINE Index hash_to_range(Index key, std::uint32_t multiplier, Index count) {
  const std::uint32_t hash = static_cast<std::uint32_t>(key) * multiplier;
  return static_cast<Index>((std::uint64_t{hash} * static_cast<std::uint64_t>(count)) >> 32);
}

}  // namespace

RowGradient::RowGradient(Call& call, Index vocabulary_size)
    : vocabulary_size_(vocabulary_size), column_count_(call.input("upstream0").column_count()) {
  for (int index = 0; index == 0 || call.has_input("tokens" + std::to_string(index)); ++index) {
    add_lookup(call, std::to_string(index));
  }
  constexpr Index max_term_count = (Index{1} << 31) / hash_entries_per_term;
  call.require(term_count_ < max_term_count, "the lookups have ", term_count_,
               " tokens, expected fewer than ", max_term_count);
  // A bucket is long enough to amortize the start of prefetching, and a small batch still has several.
  const Index terms_per_bucket = std::clamp<Index>(term_count_ / 16, 32, 256);
  bucket_count_ = ceil_div(term_count_, terms_per_bucket);
  constexpr double sort_cycles_per_term = 10;
  sort_thread_count_ = call.request_threads(sort_cycles_per_term * static_cast<double>(term_count_));
  term_chunks_ = Partition(term_count_, sort_thread_count_, cache_line_floats);
  starts_stride_ = round_up(bucket_count_ + 2, cache_line_floats);
  terms_offset_ = call.reserve_shared(term_count_ * Index{sizeof(Term) / sizeof(float)});
  next_terms_offset_ = call.reserve_shared(term_count_);
  starts_offset_ = call.reserve_shared(term_chunks_.chunk_count() * starts_stride_);
  rows_offset_ = call.reserve_shared(term_count_ * Index{sizeof(Row) / sizeof(float)});
  hash_tables_offset_ = call.reserve_shared(term_count_ * hash_entries_per_term);
  call.reserve_scratch(column_count_);
}

void RowGradient::add_lookup(const Call& call, const std::string& suffix) {
  const IndicesIn tokens = call.input<std::int32_t>("tokens" + suffix);
  const In scales = call.optional_input("scales" + suffix, tokens.size());
  const Axes sequences = scales ? Axes(call, scales, "scales") : Axes(tokens.size(), 1, 1);
  call.require(sequences.inner == 1, "'scales", suffix, "' has a last axis of size ", sequences.inner,
               ", expected 1 (one scale per token)");
  const In upstream = call.input("upstream" + suffix, checked_multiply(sequences.outer, column_count_));
  lookups_.push_back({tokens, upstream, scales, sequences, term_count_});
  term_count_ += tokens.size();
}

double RowGradient::estimate_cycles() const {
  return static_cast<double>(term_count_) * (25 + 3.0 * static_cast<double>(ceil_div(column_count_, lanes)));
}

// Calls body(term) for `terms`, which are numbered consecutively across the lookups.
template <class Body>
FASTNN_INLINE void RowGradient::for_each_term(Range terms, const Body& body) const {
  const Index column_count = column_count_;
  for (const Lookup& lookup : lookups_) {
    const Range positions{std::max<Index>(terms.begin - lookup.first_term, 0),
                          std::min(terms.end - lookup.first_term, lookup.tokens.size())};
    const std::int32_t* tokens = lookup.tokens.data();
    const float* upstream = lookup.upstream.data();
    if (!lookup.scales) {
      for (Index position = positions.begin; position < positions.end; ++position) {
        body(Term{upstream + position * column_count, 1, tokens[position]});
      }
    } else if (positions.size() > 0) {
      lookup.sequences.for_each_segment(positions, [&](Index sequence, Range steps) {
        const Index first = lookup.sequences.get_start(sequence);
        for (Index position = first + steps.begin; position < first + steps.end; ++position) {
          body(Term{upstream + sequence * column_count, lookup.scales.data()[position], tokens[position]});
        }
      });
    }
  }
}

FASTNN_INLINE Index RowGradient::get_bucket(Index row) const {
  return hash_to_range(row >> shared_index_bits, 0x9E3779B1U, bucket_count_);
}

void RowGradient::sort_chunk(const Context& context, Index chunk) const {
  const Range range = term_chunks_[chunk];
  Term* const terms = get_terms(context);
  std::int32_t* const starts = get_bucket_starts(context, chunk);
  std::fill_n(starts, bucket_count_ + 2, 0);
  starts[0] = static_cast<std::int32_t>(range.begin);
  for_each_term(range, [&](Term term) FASTNN_INLINE_LAMBDA {
    ++starts[get_bucket(validate_index(term.row, vocabulary_size_, "tokens")) + 2];
  });
  std::partial_sum(starts, starts + bucket_count_ + 2, starts);
  for_each_term(range,
                [&](Term term) FASTNN_INLINE_LAMBDA { terms[starts[get_bucket(term.row) + 1]++] = term; });
}

// Links the terms of each row into a list. They are prepended, and therefore visited in reverse order.
std::span<const RowGradient::Row> RowGradient::group_terms(const Context& context, Index bucket) const {
  Index earlier_term_count = 0;
  Index entry_count = 0;
  for (Index chunk = 0; chunk < term_chunks_.chunk_count(); ++chunk) {
    const std::int32_t* starts = get_bucket_starts(context, chunk);
    earlier_term_count += starts[bucket] - starts[0];
    entry_count += (starts[bucket + 1] - starts[bucket]) * hash_entries_per_term;
  }
  const Term* terms = get_terms(context);
  std::int32_t* const next_terms = get_next_terms(context);
  Row* const rows = reinterpret_cast<Row*>(context.shared + rows_offset_) + earlier_term_count;
  // Each entry is an index into `rows`, or negative if it is empty.
  std::int32_t* const entries = reinterpret_cast<std::int32_t*>(context.shared + hash_tables_offset_) +
                                earlier_term_count * hash_entries_per_term;
  std::fill_n(entries, entry_count, -1);
  std::int32_t row_count = 0;
  for (Index chunk = term_chunks_.chunk_count() - 1; chunk >= 0; --chunk) {
    const std::int32_t* starts = get_bucket_starts(context, chunk) + bucket;
    for (std::int32_t term = starts[1] - 1, first_term = starts[0]; term >= first_term; --term) {
      const std::int32_t index = terms[term].row;
      Index entry = hash_to_range(index, 0x85EBCA6BU, entry_count);
      while (entries[entry] >= 0 && rows[entries[entry]].index != index) {
        entry = entry + 1 < entry_count ? entry + 1 : 0;
      }
      if (entries[entry] < 0) {
        entries[entry] = row_count;
        rows[row_count++] = {index, no_term};
      }
      next_terms[term] = std::exchange(rows[entries[entry]].first_term, term);
    }
  }
  return {rows, static_cast<std::size_t>(row_count)};
}

const float* RowGradient::accumulate_terms(const Context& context, Row row, float* sums) const {
  const Term* terms = get_terms(context);
  const std::int32_t* next_terms = get_next_terms(context);
  zero_floats(sums, column_count_);
  for (std::int32_t term = row.first_term; term != no_term; term = next_terms[term]) {
    if (next_terms[term] != no_term) {
      prefetch_row(terms[next_terms[term]].upstream, column_count_);
    }
    add_scaled(terms[term].upstream, terms[term].scale, sums, column_count_);
  }
  return sums;
}

}  // namespace fastnn::FASTNN_ISA
