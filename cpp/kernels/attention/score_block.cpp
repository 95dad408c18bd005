#include "kernels/attention/score_block.h"

#include "kernels/common/axes.h"
#include "simd/transpose.h"

namespace fastnn::FASTNN_ISA {
namespace {

FASTNN_INLINE void forbid_scores(Mask is_forbidden, float* scores) {
  FullAccess::store(scores, xsimd::select(is_forbidden, Vector(-infinity), FullAccess::load(scores)));
}

}  // namespace

void ScoreBlock::compute_products(const HeadMatrix& key_rows, Index first_row, const HeadMatrix& query_rows,
                                  float* products) const {
  for_each_key_strip([&](Range strip, Range columns) {
    key_rows.multiply_by_transposed({first_row + strip.begin, first_row + strip.end}, query_rows, columns,
                                    {products + strip.begin * score_stride + columns.begin, score_stride});
  });
}

void ScoreBlock::mask_scores(const AttentionMask& mask, float* scores) const {
  if (diagonal_ + 1 < keys.size()) {
    mask_future_keys(scores);
  }
  if (mask.tensor) {
    mask.query_stride == 0 ? apply_key_mask(mask, scores) : apply_query_mask(mask, scores);
  }
}

void ScoreBlock::mask_future_keys(float* scores) const {
  for (Index query = 0; query < queries.size(); query += lanes) {
    const Index first = std::max<Index>(query + diagonal_ + 1, 0);
    const Index key_count = count_strip_keys(query);
    Vector first_allowed_lane(static_cast<float>(first - query - diagonal_));
    for (Index key = first; key < key_count; ++key, first_allowed_lane += Vector(1.0F)) {
      forbid_scores(get_lane_indices<float>() < first_allowed_lane, scores + key * score_stride + query);
    }
  }
}

// For a mask that is the same for all queries.
void ScoreBlock::apply_key_mask(const AttentionMask& mask, float* scores) const {
  const float* values = mask.get_address(sequence, head, 0, keys.begin);
  for (Index key = 0; key < keys.size(); ++key) {
    if (values[key * mask.key_stride] == 0) {
      fill_floats(scores + key * score_stride, round_up(queries.size(), lanes), -infinity);
    }
  }
}

// For a mask with a row for each query, which is transposed one tile at a time.
void ScoreBlock::apply_query_mask(const AttentionMask& mask, float* scores) const {
  constexpr Index tile_key_count = 64;
  alignas(64) std::array<float, tile_key_count * lanes> tile{};
  for (Index query = 0; query < queries.size(); query += lanes) {
    const Index key_count = count_strip_keys(query);
    for (Index first = 0; first < key_count; first += tile_key_count) {
      const Index count = std::min(tile_key_count, key_count - first);
      transpose(mask.get_address(sequence, head, queries.begin + query, keys.begin + first),
                mask.query_stride, tile.data(), lanes, std::min(lanes, queries.size() - query),
                mask.key_stride == 0 ? 1 : count);
      for (Index key = 0; key < count; ++key) {
        forbid_scores(FullAccess::load(&tile[key * mask.key_stride * lanes]) == Vector(0.0F),
                      scores + (first + key) * score_stride + query);
      }
    }
  }
}

}  // namespace fastnn::FASTNN_ISA
