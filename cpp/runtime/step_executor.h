// Executes consecutive steps that have the same sizes: fills the feeds and calls the kernels.
#pragma once

#include <set>

#include "runtime/dispatch.h"
#include "runtime/feeds.h"
#include "runtime/workspace.h"

namespace fastnn {

class Workspace::StepExecutor {
 public:
  StepExecutor(const Workspace& workspace, Binding& binding, const RunRequest& run, Index step_count,
               Cursor& cursor)
      : workspace_(workspace), binding_(binding), run_(run), cursor_(cursor), profiler_(run.profile) {
    for (std::size_t index = 0; index < run.feeds.size(); ++index) {
      const Feed& feed = run.feeds[index];
      const bool is_aliased = !is_sanitized && !binding.feed_views[index].empty() &&
                              has_tensor_layout(feed, get_feed_tensor(index));
      const Conversion conversion =
          get_feed_tensor(index).dtype == DType::int32 ? Conversion::int32 : Conversion::float32;
      readers_.push_back(is_aliased ? RowReader()
                                    : get_active_isa().create_row_reader(feed.array, conversion));
      validate_feed(feed, index, get_feed_tensor(index), cursor.feed_rows[index], step_count);
      if (feed.is_ordered && step_count > 1 && binding.feed_ranges[index].thread_count == 1) {
        prefetchers_.emplace_back(feed, get_feed_tensor(index), std::ssize(binding.calls));
      }
    }
  }

  void run_step(Context& context) {
    context.step = run_.first_step + cursor_.step;
    profiler_.begin_call(context.team, CallProfiler::feed_index);
    if constexpr (is_sanitized) {
      poison_except_feeds();
    }
    fill_feeds(context);
    profiler_.end_call(CallProfiler::feed_index);
    const Index first_call = workspace_.descriptor_.preparation_call_count;
    for (Index index = 0; index < std::ssize(binding_.calls); ++index) {
      for (const RowPrefetcher& prefetcher : prefetchers_) {
        prefetcher.prefetch_rows(cursor_.step + 1, index);
      }
      profiler_.begin_call(context.team, first_call + index);
      if constexpr (is_sanitized) {
        poison_except_operands(binding_.calls[index]);
      }
      if (index < std::ssize(run_.call_keys)) {
        context.seed = run_.call_keys[index].seed;
        context.step = run_.call_keys[index].step + cursor_.step;
      }
      binding_.calls[index].run(context);
      profiler_.end_call(first_call + index);
    }
    for (const Index tensor_index : binding_.result_tensors) {
      Tensor& tensor = binding_.tensors[tensor_index];
      tensor.data = tensor.get_element_address(tensor.size);
    }
  }

 private:
  const Tensor& get_feed_tensor(std::size_t feed_index) const {
    return binding_.tensors[workspace_.descriptor_.feeds[feed_index]];
  }

  void fill_feeds(Context& context) {
    for (std::size_t index = 0; index < run_.feeds.size(); ++index) {
      const Feed& feed = run_.feeds[index];
      const Tensor& tensor = get_feed_tensor(index);
      const Index row_count = get_rows_per_step(tensor);
      const Index first_row = cursor_.feed_rows[index];
      cursor_.feed_rows[index] += is_constant_feed(feed, tensor) ? 0 : row_count;
      if (!readers_[index]) {  // no call writes the slot, so its tensors alias the caller's array
        const char* data = feed.array.data + first_row * (tensor.byte_count() / row_count);
        for (Tensor* view : binding_.feed_views[index]) {
          view->data = const_cast<char*>(data);
        }
        continue;
      }
      const RowSelection selection{feed.is_ordered ? feed.order.data() + first_row : nullptr, first_row,
                                   row_count};
      binding_.feed_ranges[index].run(context, [&](Range elements, float*) {
        readers_[index](selection, elements, tensor.get_element_address(elements.begin));
      });
    }
  }

  void poison_except_feeds() const {
    poison_buffer(workspace_.arena_);
    workspace_.scratch_.poison_except({});
    for (std::size_t index = 0; index < run_.feeds.size(); ++index) {
      unpoison_and_fill_nan(get_feed_tensor(index));
    }
  }

  void poison_except_operands(const BoundCall& call) const {
    poison_buffer(workspace_.arena_);
    workspace_.scratch_.poison_except(call.requirements());
    std::set<const void*> input_addresses;
    for (const auto& [name, tensor_index] : call.descriptor().list_operands()) {
      const Tensor& tensor = binding_.tensors[tensor_index];
      unpoison_range(tensor.data, tensor.buffer_size());
      input_addresses.insert(tensor.data);
    }
    for (const auto& [name, tensor_index] : call.descriptor().outputs) {
      const Tensor& tensor = binding_.tensors[tensor_index];
      if (input_addresses.contains(tensor.data)) {
        unpoison_range(tensor.data, tensor.buffer_size());
      } else {
        unpoison_and_fill_nan(tensor);
      }
    }
  }

  const Workspace& workspace_;
  Binding& binding_;
  const RunRequest& run_;
  Cursor& cursor_;
  std::vector<RowReader> readers_;  // empty for a feed whose tensors alias the caller's array
  std::vector<RowPrefetcher> prefetchers_;
  CallProfiler profiler_;
};

}  // namespace fastnn
