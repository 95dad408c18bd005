// The process-wide cache of tensors that are computed from weights alone, such as packed matrices.
//
// Programs that compute the same tensors from the same weights share one entry, on any thread. The cache
// references entries weakly: an entry is destroyed with the last program that uses it, and its value is freed
// earlier if one of its weights is deleted.
//
// A value is immutable while a run pins it. A stale value is recomputed in place unless another run still
// pins it. One mutex guards all entries. It is never held while a value is computed, or across a fork.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "base/buffer.h"

namespace fastnn {

// The outputs of one preparation call.
class PreparedTensors {
 public:
  // Allocates a tensor for each of `sizes`.
  explicit PreparedTensors(std::span<const Index> sizes);
  ~PreparedTensors();
  PreparedTensors(const PreparedTensors&) = delete;
  PreparedTensors& operator=(const PreparedTensors&) = delete;

  float* get_data(Index output_index) const { return buffers_[output_index].data(); }
  Index byte_count() const { return byte_count_; }

  // Returns the bytes of all instances in the process.
  static Index get_total_byte_count();

 private:
  std::vector<Buffer> buffers_;
  Index byte_count_ = 0;
};

class WeightCache {
 public:
  class Entry;
  using Pin = std::shared_ptr<const PreparedTensors>;

  struct Lookup {
    std::shared_ptr<Entry> entry;
    std::vector<std::uint64_t> versions;  // of the entry's weights
    Pin pin;
  };

  static WeightCache& get_instance();

  // Returns the entry for `key`, which must determine the computation and `weight_identities`.
  std::shared_ptr<Entry> get_or_create_entry(const std::string& key,
                                             std::vector<std::uint64_t> weight_identities);

  // Sets `pin` in each of `lookups` whose entry was computed from `versions`. Returns true if all were.
  bool pin_current_values(std::span<Lookup> lookups);

  // Sets `lookup.pin`. If the value is stale, calls `compute` on tensors of `sizes`, or waits for the thread
  // that is already doing so.
  void pin_or_compute(Lookup& lookup, std::span<const Index> sizes,
                      const std::function<void(const PreparedTensors&)>& compute);

  // Frees every value that was computed from the weight `identity`.
  void release_weight(std::uint64_t identity);

  // The bytes that have been computed into entries since the process started.
  Index computed_byte_count() const { return computed_byte_count_; }

 private:
  WeightCache();

  static bool try_pin(Lookup& lookup);
  bool pin_or_claim(Lookup& lookup, Pin& stale_value);
  void publish_value(const Lookup& lookup);
  void remove_entry(Entry& entry);

  std::mutex mutex_;
  std::unordered_map<std::string, std::weak_ptr<Entry>> entries_;
  std::unordered_map<std::uint64_t, std::unordered_set<Entry*>> entries_by_weight_;
  // Incremented in a forked child, which invalidates the claims of the parent's threads.
  std::uint64_t fork_generation_ = 0;
  std::atomic<Index> computed_byte_count_{0};
};

// Returns an integer that no other call in this process returns.
std::uint64_t create_unique_id();

class WeightCache::Entry {
 public:
  Entry(std::string key, std::vector<std::uint64_t> weight_identities)
      : key_(std::move(key)), weight_identities_(std::move(weight_identities)) {}
  ~Entry() { get_instance().remove_entry(*this); }
  Entry(const Entry&) = delete;
  Entry& operator=(const Entry&) = delete;

  // Represents this entry in the keys of those that are computed from it.
  std::uint64_t id() const { return id_; }

 private:
  friend WeightCache;

  const std::uint64_t id_ = create_unique_id();
  const std::string key_;
  const std::vector<std::uint64_t> weight_identities_;
  Pin value_;                                      // null while a thread computes it
  std::vector<std::uint64_t> versions_;            // that `value_` was computed from
  std::optional<std::uint64_t> claim_generation_;  // the fork generation of the thread that computes it
};

}  // namespace fastnn
