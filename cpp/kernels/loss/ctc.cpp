// Connectionist temporal classification (Graves et al. 2006):
//
//     scores[n] = -log(the sum of the probabilities of all alignments of targets[n]) / the label count
//
// x holds the logits (rows, steps, classes), and "targets" each row's labels, followed by negative padding. A
// score is infinity if no alignment exists. The optional "gradient" is that of each row's score, and is
// overwritten. The states are the labels interleaved with blanks. Path sums are stored in log space, and
// vectorization is across states.
#include <cmath>

#include "kernels/common/axes.h"
#include "kernels/normalization/softmax.h"
#include "kernels/registry.h"
#include "simd/row_operations.h"

namespace fastnn::FASTNN_ISA {
namespace {

// Represents log(0). It is finite, so that the difference of two such values is not NaN.
constexpr float log_zero = -1e30F;

FASTNN_INLINE Vector compute_log_sum_exp(Vector first, Vector second, Vector third) {
  const Vector maximum = xsimd::max(xsimd::max(first, second), third);
  const auto compute_shifted_exp = [&](Vector term)
                                       FASTNN_INLINE_LAMBDA { return Exponential(term - maximum).value(); };
  return maximum +
         xsimd::log(compute_shifted_exp(first) + compute_shifted_exp(second) + compute_shifted_exp(third));
}

class Ctc {
 public:
  explicit Ctc(Call& call)
      : x_(call.input("x")),
        axes_(call, x_, "x"),
        targets_(call.input<std::int32_t>("targets")),
        label_axes_(call, targets_, "targets"),
        scores_(call.output("scores", axes_.outer)),
        gradient_(call.optional_output("gradient", x_.size())),
        blank_(call.get_integer("blank", 0)),
        stride_(round_up(2 * label_axes_.max_length() + 1, lanes) + 2 * lanes) {
    call.require(label_axes_.outer == axes_.outer && label_axes_.inner == 1, "'targets' has ",
                 label_axes_.outer, " sequences of width ", label_axes_.inner, ", expected ", axes_.outer,
                 " of width 1");
    call.require(blank_ < axes_.inner, "'blank' is ", blank_, ", expected a class index in [0, ", axes_.inner,
                 ")");
    const double step_cycles = estimate_softmax_cycles(axes_.inner) + 15.0 * static_cast<double>(stride_);
    thread_count_ = call.request_threads(step_cycles * static_cast<double>(axes_.row_count()));
    call.reserve_scratch(checked_multiply(2 * axes_.max_length() + 6, stride_) +
                         round_up(axes_.inner, lanes));
  }

  void operator()(Context& context) const {
    context.team.parallel_for(axes_.outer, thread_count_,
                              [&](Index row, float* scratch) { run_row(row, scratch); });
  }

 private:
  // Rows with one value per state, padded with `log_zero` on both sides.
  struct StateTable {
    float* data;
    Index stride;

    float* operator[](Index row) const { return data + row * stride + lanes; }
  };

  struct Row {
    Index step_count;
    Index state_count;
    const float* x;
    float* gradient;
    std::int32_t* classes;  // of each state
    float* skip_penalties;  // 0 if state s is reachable from s - 2, else `log_zero`
    StateTable emissions;
    StateTable forward;  // row t + 1 sums the paths that end in each state at step t
    StateTable backward;
    float* exponentials;
  };

  void run_row(Index index, float* scratch) const {
    const std::int32_t* labels = targets_.data() + label_axes_.get_start(index);
    const Index label_count = std::find_if(labels, labels + label_axes_.get_length(index),
                                           [](std::int32_t label) { return label < 0; }) -
                              labels;
    const Index first = axes_.get_start(index) * axes_.inner;
    const Index step_count = axes_.get_length(index);
    const Index stride = round_up(2 * label_count + 1, lanes) + 2 * lanes;
    const StateTable table{scratch, stride};
    const Row row{.step_count = step_count,
                  .state_count = 2 * label_count + 1,
                  .x = x_.data() + first,
                  .gradient = gradient_ ? gradient_.data() + first : nullptr,
                  .classes = reinterpret_cast<std::int32_t*>(table[0]),
                  .skip_penalties = table[1],
                  .emissions = {scratch + 5 * stride, stride},
                  .forward = {scratch + (5 + step_count) * stride, stride},
                  .backward = {scratch + 2 * stride, stride},
                  .exponentials = scratch + (2 * step_count + 6) * stride};
    fill_floats(scratch, (2 * step_count + 6) * stride, log_zero);
    for (Index state = 0; state < row.state_count; ++state) {
      const bool is_label = state % 2 == 1;
      row.classes[state] = static_cast<std::int32_t>(
          is_label ? validate_index(labels[state / 2], axes_.inner, "targets") : blank_);
      row.skip_penalties[state] =
          is_label && state > 1 && labels[state / 2] != labels[state / 2 - 1] ? 0 : log_zero;
    }
    const float inverse_label_count = 1.0F / static_cast<float>(std::max<Index>(label_count, 1));
    compute_emissions(row, inverse_label_count);
    const float log_likelihood = run_forward(row);
    scores_.data()[index] = log_likelihood < log_zero / 2 ? infinity : -log_likelihood * inverse_label_count;
    if (row.gradient != nullptr) {
      run_backward(row, log_likelihood, inverse_label_count);
    }
  }

  // Computes each state's log-probability at each time step, and initializes the gradient to the scaled
  // softmax.
  void compute_emissions(const Row& row, float inverse_label_count) const {
    const Index class_count = axes_.inner;
    for (Index step = 0; step < row.step_count; ++step) {
      const float* logits = row.x + step * class_count;
      const float maximum = find_row_maximum(logits, class_count);
      const float sum = compute_shifted_exponentials(logits, class_count, maximum, row.exponentials);
      const float log_sum = std::log(sum);
      for (Index state = 0; state < row.state_count; ++state) {
        row.emissions[step][state] = std::max(logits[row.classes[state]] - maximum - log_sum, log_zero);
      }
      for_each_vector(row.gradient != nullptr ? class_count : 0, [&](Index state, auto access) {
        access.store(row.gradient + step * class_count + state,
                     FullAccess::load(row.exponentials + state) * Vector(inverse_label_count / sum));
      });
    }
  }

  // Returns the log-probability of all paths.
  static float run_forward(const Row& row) {
    row.forward[0][0] = 0;
    for (Index step = 0; step < row.step_count; ++step) {
      const float* previous = row.forward[step];
      for (Index state = 0; state < row.state_count; state += lanes) {
        const Vector paths = compute_log_sum_exp(
            FullAccess::load(previous + state), FullAccess::load(previous + state - 1),
            FullAccess::load(previous + state - 2) + FullAccess::load(row.skip_penalties + state));
        FullAccess::store(row.forward[step + 1] + state,
                          paths + FullAccess::load(row.emissions[step] + state));
      }
    }
    const float* last = row.forward[row.step_count] + row.state_count;
    return compute_log_sum_exp(Vector(last[-1]), Vector(last[-2]), Vector(log_zero)).get(0);
  }

  // Subtracts the posterior probability of each state at each time step from the gradient.
  void run_backward(const Row& row, float log_likelihood, float inverse_label_count) const {
    float* const posteriors = row.backward[2];
    row.backward[row.step_count % 2][row.state_count - 1] = 0;
    for (Index step = row.step_count - 1; step >= 0; --step) {
      const float* next = row.backward[(step + 1) % 2];
      for (Index state = 0; state < row.state_count; state += lanes) {
        const Vector paths = compute_log_sum_exp(
            FullAccess::load(next + state), FullAccess::load(next + state + 1),
            FullAccess::load(next + state + 2) + FullAccess::load(row.skip_penalties + state + 2));
        FullAccess::store(row.backward[step % 2] + state,
                          paths + FullAccess::load(row.emissions[step] + state));
        FullAccess::store(posteriors + state, Exponential(FullAccess::load(row.forward[step + 1] + state) +
                                                          paths - Vector(log_likelihood))
                                                  .value());
      }
      // Rounding error grows with the length. Normalizing each step's posteriors to sum to 1 removes most of
      // it.
      const float scale = inverse_label_count / sum_row(posteriors, row.state_count);
      for (Index state = 0; state < row.state_count; ++state) {
        row.gradient[step * axes_.inner + row.classes[state]] -= posteriors[state] * scale;
      }
    }
  }

  In x_;
  Axes axes_;
  IndicesIn targets_;
  Axes label_axes_;
  Out scores_;
  Out gradient_;
  Index blank_;
  Index stride_;
  int thread_count_ = 1;
};

}  // namespace

void add_ctc_kernels(Registry& registry) { registry["ctc"] = create_kernel<Ctc>; }

}  // namespace fastnn::FASTNN_ISA
