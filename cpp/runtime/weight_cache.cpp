#include "runtime/weight_cache.h"

#include <pthread.h>

#include <chrono>
#include <thread>
#include <utility>

#include "runtime/memory_poisoning.h"

namespace fastnn {
namespace {

// Waiting threads poll, since a condition variable is unusable in a child that was forked during a wait.
constexpr std::chrono::microseconds claim_poll_interval{50};

std::atomic<Index> prepared_byte_count{0};
std::atomic<std::uint64_t> next_unique_id{0};

// Constructs the cache at load time, so that no fork can interrupt the construction.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] const WeightCache& initialized_cache = WeightCache::get_instance();

}  // namespace

std::uint64_t create_unique_id() { return next_unique_id++; }

PreparedTensors::PreparedTensors(std::span<const Index> sizes) {
  for (const Index size : sizes) {
    Buffer& buffer = buffers_.emplace_back();
    buffer.reserve(size + redzone_size, Buffer::Padding::limited);
    poison_buffer(buffer);  // the redzone stays poisoned, since concurrent runs share the tensor
    unpoison_range(buffer.data(), size);
    byte_count_ += size * Index{sizeof(float)};
  }
  prepared_byte_count += byte_count_;
}

PreparedTensors::~PreparedTensors() { prepared_byte_count -= byte_count_; }

Index PreparedTensors::get_total_byte_count() { return prepared_byte_count; }

WeightCache::WeightCache() {
  pthread_atfork([] { get_instance().mutex_.lock(); }, [] { get_instance().mutex_.unlock(); },
                 [] {
                   ++get_instance().fork_generation_;
                   get_instance().mutex_.unlock();
                 });
}

WeightCache& WeightCache::get_instance() {
  static auto* const instance = new WeightCache();  // never destroyed: daemon threads may run during exit
  return *instance;
}

std::shared_ptr<WeightCache::Entry> WeightCache::get_or_create_entry(
    const std::string& key, std::vector<std::uint64_t> weight_identities) {
  std::shared_ptr<Entry> entry;  // outlives the lock, which its destructor acquires
  const std::scoped_lock lock(mutex_);
  std::weak_ptr<Entry>& reference = entries_[key];
  entry = reference.lock();
  if (!entry) {
    entry = std::make_shared<Entry>(key, std::move(weight_identities));
    for (const std::uint64_t identity : entry->weight_identities_) {
      entries_by_weight_[identity].insert(entry.get());
    }
    reference = entry;
  }
  return entry;
}

void WeightCache::remove_entry(Entry& entry) {
  const std::scoped_lock lock(mutex_);
  // Another thread may already have created a new entry under the same key.
  if (const auto position = entries_.find(entry.key_);
      position != entries_.end() && position->second.expired()) {
    entries_.erase(position);
  }
  for (const std::uint64_t identity : entry.weight_identities_) {
    if (const auto position = entries_by_weight_.find(identity); position != entries_by_weight_.end()) {
      position->second.erase(&entry);
      if (position->second.empty()) {
        entries_by_weight_.erase(position);
      }
    }
  }
}

// The caller holds the mutex.
bool WeightCache::try_pin(Lookup& lookup) {
  if (!lookup.entry->value_ || lookup.entry->versions_ != lookup.versions) {
    return false;
  }
  lookup.pin = lookup.entry->value_;
  return true;
}

bool WeightCache::pin_current_values(std::span<Lookup> lookups) {
  const std::scoped_lock lock(mutex_);
  return std::ranges::count_if(lookups, try_pin) == std::ssize(lookups);
}

// Returns true if it pinned a current value. Otherwise this thread has claimed the entry, and must call
// `publish_value`.
bool WeightCache::pin_or_claim(Lookup& lookup, Pin& stale_value) {
  Entry& entry = *lookup.entry;
  for (;; std::this_thread::sleep_for(claim_poll_interval)) {
    const std::scoped_lock lock(mutex_);
    if (try_pin(lookup)) {
      return true;
    }
    if (entry.claim_generation_ != fork_generation_) {
      entry.versions_ = lookup.versions;
      entry.claim_generation_ = fork_generation_;
      stale_value = std::exchange(entry.value_, nullptr);
      return false;
    }
  }
}

// Stores `lookup.pin`, which is null after a failure, and ends the claim.
void WeightCache::publish_value(const Lookup& lookup) {
  const std::scoped_lock lock(mutex_);
  lookup.entry->value_ = lookup.pin;
  lookup.entry->claim_generation_.reset();
}

void WeightCache::pin_or_compute(Lookup& lookup, std::span<const Index> sizes,
                                 const std::function<void(const PreparedTensors&)>& compute) {
  Pin value;
  if (pin_or_claim(lookup, value)) {
    return;
  }
  try {
    // No new pin can appear, since the value has been removed from the entry.
    if (value.use_count() != 1) {
      value = std::make_shared<const PreparedTensors>(sizes);
    }
    std::atomic_thread_fence(std::memory_order_acquire);  // orders the writes after the last reader's unpin
    compute(*value);
  } catch (...) {
    publish_value(lookup);
    throw;
  }
  computed_byte_count_ += value->byte_count();
  lookup.pin = std::move(value);
  publish_value(lookup);
}

void WeightCache::release_weight(std::uint64_t identity) {
  std::vector<Pin> released_values;  // freed after the lock is released
  const std::scoped_lock lock(mutex_);
  if (const auto position = entries_by_weight_.find(identity); position != entries_by_weight_.end()) {
    for (Entry* entry : position->second) {
      released_values.push_back(std::exchange(entry->value_, nullptr));
    }
  }
}

}  // namespace fastnn
