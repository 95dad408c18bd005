// The forward and backward time loops of recurrent layers, with the cells of cells.h:
//
//     hidden[t] = cell(input[t], hidden[t - 1] W)
//
// Tensors are (rows, steps, G * units) with G concatenated gates, or (rows, steps, units). One dense GEMM
// computes the input terms of all steps beforehand, and another the weight gradients afterwards, so a step in
// either direction is a GEMM with the recurrent weights W followed by the cell. The initial state is
// "first_hidden" and "first_cell", or zero, and the final state is "last" and "last_cell", all (rows, units).
// Step index -1 denotes the initial state. Gradients are not accumulated.
#include "base/buffer.h"
#include "gemm/gemm.h"
#include "kernels/common/precision.h"
#include "kernels/recurrent/cells.h"
#include "kernels/recurrent/schedule.h"
#include "kernels/registry.h"

namespace fastnn::FASTNN_ISA {
namespace {

// In the packed weights, the gates of each vector of units are adjacent, so a unit range is a column range.
PackedLayout create_forward_layout(const Call& call, Index gate_count, Index unit_count) {
  return PackedLayout::create(unit_count, gate_count * round_up(unit_count, lanes), uses_bfloat16(call));
}

Kernel create_pack_gates_kernel(Call& call) {
  const In weight = call.input("weight");
  const Index unit_count = weight.row_count();
  const Index gate_count = weight.column_count() / unit_count;
  call.require(gate_count * unit_count == weight.column_count(), "'weight' has shape ", weight.shape(),
               ", expected (units, gates * units)");
  const PackedLayout packed_layout = create_forward_layout(call, gate_count, unit_count);
  const Out packed = get_packed_output(call, packed_layout.size(), packed_layout.is_paired);
  const ParallelRange parallel_range =
      call.create_parallel_range(unit_count, 2.0 * static_cast<double>(gate_count * unit_count), lanes);
  return [=](Context& context) {
    parallel_range.run(context, [&](Range range, float*) {
      for (Index unit = range.begin; unit < range.end; unit += lanes) {
        for (Index gate = 0; gate < gate_count; ++gate) {
          const Index column = unit * gate_count + gate * lanes;
          const UnpackedMatrix matrix{weight.data() + gate * unit_count + unit, weight.column_count(), 1};
          pack_panels(matrix.view_as_pairs(packed_layout.is_paired, unit_count), packed_layout, packed.data(),
                      {0, packed_layout.depth}, {column, column + std::min(lanes, unit_count - unit)});
        }
      }
    });
  };
}

// Values passed between time steps, one row for each row of the batch. There are two copies, since one thread
// may write a step's values while another still reads those of the previous step.
class DoubleBuffer {
 public:
  DoubleBuffer(Call& call, const Partition& chunks, Index width)
      : width_(width), stride_(round_up_to_odd_cache_lines(width)) {
    for (Index chunk = 0; chunk < chunks.chunk_count(); ++chunk) {
      const Index size = checked_multiply(chunks[chunk].size(), stride_);
      const Index first = call.reserve_shared(2 * size + chunk_padding);
      for (Index offset = first; offset < first + size; offset += stride_) {
        offsets_.push_back({offset, offset + size});
      }
    }
  }

  float* get_row(const Context& context, Index step, Index row) const {
    return context.shared + offsets_[row][step & 1];
  }

  // Returns `rows` of one chunk as a left GEMM operand. If `is_paired`, they are converted into `scratch`.
  StridedMatrix get_left_operand(const Context& context, Index step, Range rows, bool is_paired,
                                 float* scratch) const {
    const StridedMatrix matrix{get_row(context, step, rows.begin), stride_, 1};
    return is_paired ? pair_rows(matrix, rows.size(), width_, scratch) : matrix;
  }

 private:
  // Follows each row chunk to avoid false sharing: the hardware prefetches past the end of a thread's rows,
  // into those that another thread writes at every step.
  static constexpr Index chunk_padding = 65 * cache_line_floats;

  Index width_;
  Index stride_;
  std::vector<std::array<Index, 2>> offsets_;  // of each row's copies
};

// The row of an optional tensor at one time step, as `Count` blocks of `unit_count` elements.
//
// Rows are far apart and accessed in short spans, which the hardware does not prefetch. So each access
// prefetches the same element of the next step, at a distance of `prefetch_steps` rows.
template <int Count, class Value>
class StepRow {
 public:
  StepRow(Operand<Value> tensor, Index position, Index prefetch_steps, Index unit_count)
      : row_(tensor ? tensor.data() + position * Count * unit_count : nullptr),
        prefetch_offset_(prefetch_steps * Count * unit_count),
        unit_count_(unit_count) {}

  explicit operator bool() const { return row_ != nullptr; }

  template <class Access>
  FASTNN_INLINE void load(Access access, Index unit, Vector* values) const {
    for (int block = 0; block < Count; ++block) {
      values[block] = access.load(row_ + block * unit_count_ + unit);
      __builtin_prefetch(row_ + block * unit_count_ + unit + prefetch_offset_, 0, 2);
    }
  }

  template <class Access>
  FASTNN_INLINE void store(Access access, Index unit, const Vector* values) const {
    for (int block = 0; row_ != nullptr && block < Count; ++block) {
      access.store(row_ + block * unit_count_ + unit, values[block]);
      __builtin_prefetch(row_ + block * unit_count_ + unit + prefetch_offset_, 0, 2);
    }
  }

 private:
  Value* row_;
  Index prefetch_offset_;
  Index unit_count_;
};

// Copies `count` units of `state`, or zeros if it is absent, and zero-pads them to a full vector.
FASTNN_INLINE void load_state(In state, Index offset, Index count, float* destination) {
  zero_floats(destination, round_up(count, lanes));
  if (state) {
    copy_floats(state.data() + offset, destination, count);
  }
}

FASTNN_INLINE void store_state(const float* source, Index count, Out state, Index offset) {
  if (state) {
    copy_floats(source, state.data() + offset, count);
  }
}

// Every output is optional. "gates" may overwrite "input". "previous" is the hidden state before
// each step, which the recurrent weights' gradient needs.
template <class Cell>
class RecurrentForward {
 public:
  explicit RecurrentForward(Call& call)
      : input_(call.input("input")),
        loop_(call, input_, "input", Cell::gate_count, Cell::cycles),
        packed_layout_(create_forward_layout(call, Cell::gate_count, loop_.unit_count)),
        packed_(get_packed_input(call, packed_layout_.size(), packed_layout_.is_paired)),
        carry_(call.optional_input("bias_candidate", loop_.unit_count)),
        first_hidden_(call.optional_input("first_hidden", loop_.row_count * loop_.unit_count)),
        first_cell_(call.optional_input("first_cell", loop_.row_count * loop_.unit_count)),
        sequence_(call.optional_output("sequence", input_.size() / Cell::gate_count)),
        last_(call.optional_output("last", loop_.row_count * loop_.unit_count)),
        last_cell_(call.optional_output("last_cell", loop_.row_count * loop_.unit_count)),
        previous_(call.optional_output("previous", input_.size() / Cell::gate_count)),
        gates_(call.optional_output("gates", input_.size())),
        extras_(call.optional_output("extras", input_.size() / Cell::gate_count * Cell::extra_count)),
        hidden_(call, loop_.row_chunks(), loop_.unit_count),
        carries_(call, loop_.row_chunks(), loop_.unit_count) {}

  void operator()(Context& context) const {
    loop_.run(context, -1, false, [&](Index step, Range rows, Range units, float* products) {
      if (step < 0) {
        load_initial_state(context, rows, units);
        return;
      }
      const Index width = Cell::gate_count * round_up(units.size(), lanes);
      gemm_cached(hidden_.get_left_operand(context, step - 1, rows, packed_layout_.is_paired,
                                           products + loop_.sum_buffer_size),
                  packed_layout_.view_panels(packed_.data()).slice_from(0, Cell::gate_count * units.begin),
                  OutputMatrix{products, width},
                  {rows.size(), width, step == 0 && !first_hidden_ ? 0 : packed_layout_.depth}, nullptr);
      for (Index row = rows.begin; row < rows.end; ++row) {
        run_cells(context, step, row, units, products + (row - rows.begin) * width);
      }
    });
  }

 private:
  void load_initial_state(const Context& context, Range rows, Range units) const {
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Index offset = loop_.sequences[row].row * loop_.unit_count + units.begin;
      load_state(first_hidden_, offset, units.size(), hidden_.get_row(context, -1, row) + units.begin);
      load_state(carry_ ? carry_ : first_cell_, carry_ ? units.begin : offset, units.size(),
                 carries_.get_row(context, 0, row) + units.begin);
    }
  }

  void run_cells(const Context& context, Index step, Index row, Range units, float* products) const {
    const Index unit_count = loop_.unit_count;
    const Sequence sequence = loop_.sequences[row];
    const Index position = sequence.origin + step * loop_.direction;
    const Index prefetch_steps = step + 1 < sequence.length ? loop_.direction : 0;
    const StepRow<Cell::gate_count, const float> input(input_, position, prefetch_steps, unit_count);
    const StepRow<Cell::gate_count, float> gates(gates_, position, prefetch_steps, unit_count);
    const StepRow<Cell::extra_count, float> extras(extras_, position, prefetch_steps, unit_count);
    const StepRow<1, float> previous_output(previous_, position, prefetch_steps, unit_count);
    const StepRow<1, float> sequence_row(sequence_, position, prefetch_steps, unit_count);
    const float* previous = hidden_.get_row(context, step - 1, row);
    float* hidden = hidden_.get_row(context, step, row);
    float* carry = carries_.get_row(context, 0, row);
    // Two loops, since the core overlaps more iterations of a shorter chain of dependent operations.
    for_each_vector(units, [&](Index unit, auto access) FASTNN_INLINE_LAMBDA {
      ForwardStep values;
      input.load(access, unit, values.input);
#pragma GCC unroll 4
      for (int gate = 0; gate < Cell::early_gate_count; ++gate) {
        float* product = products + (unit - units.begin) * Cell::gate_count + gate * lanes;
        FullAccess::store(product, Cell::activate_gate(gate, values.input[gate] + FullAccess::load(product)));
      }
    });
    for_each_vector(units, [&](Index unit, auto access) FASTNN_INLINE_LAMBDA {
      ForwardStep values;
      input.load(access, unit, values.input);
      for (int gate = 0; gate < Cell::gate_count; ++gate) {
        (gate < Cell::early_gate_count ? values.gate : values.product)[gate] =
            FullAccess::load(products + (unit - units.begin) * Cell::gate_count + gate * lanes);
      }
      values.hidden = FullAccess::load(previous + unit);
      values.carry = FullAccess::load(carry + unit);
      previous_output.store(access, unit, &values.hidden);
      Cell::compute_forward(values);
      FullAccess::store(hidden + unit, values.hidden);
      FullAccess::store(carry + unit, values.carry);
      sequence_row.store(access, unit, &values.hidden);
      gates.store(access, unit, values.gate);
      extras.store(access, unit, values.extra);
    });
    if (step + 1 == sequence.length) {
      store_state(hidden + units.begin, units.size(), last_, sequence.row * unit_count + units.begin);
      store_state(carry + units.begin, units.size(), last_cell_, sequence.row * unit_count + units.begin);
    }
  }

  In input_;
  TimeLoop loop_;
  PackedLayout packed_layout_;
  In packed_;
  In carry_;  // the initial carry, if it is the same for all rows
  In first_hidden_;
  In first_cell_;
  Out sequence_;
  Out last_;
  Out last_cell_;
  Out previous_;
  Out gates_;
  Out extras_;
  DoubleBuffer hidden_;
  DoubleBuffer carries_;
};

// Reads the optional gradients of "sequence", "last" and "last_cell". Writes the gradients of the initial
// state, of the gates' "input" terms, which may overwrite "gates", and of their "product" terms if these
// differ.
template <class Cell>
class RecurrentBackward {
 public:
  explicit RecurrentBackward(Call& call)
      : gates_(call.input("gates")),
        loop_(call, gates_, "gates", Cell::gate_count, Cell::cycles / 4),
        packed_layout_(
            PackedLayout::create(Cell::gate_count * loop_.unit_count, loop_.unit_count, uses_bfloat16(call))),
        packed_(get_packed_input(call, packed_layout_.size(), packed_layout_.is_paired)),
        extras_(Cell::extra_count > 0
                    ? call.input("extras", gates_.size() / Cell::gate_count * Cell::extra_count)
                    : gates_),
        sequence_(call.optional_input("sequence", gates_.size() / Cell::gate_count)),
        last_(call.optional_input("last", loop_.row_count * loop_.unit_count)),
        last_cell_(call.optional_input("last_cell", loop_.row_count * loop_.unit_count)),
        first_hidden_(call.optional_output("first_hidden", loop_.row_count * loop_.unit_count)),
        first_cell_(call.optional_output("first_cell", loop_.row_count * loop_.unit_count)),
        input_(call.optional_output("input", gates_.size())),
        product_(Cell::has_gated_product ? call.optional_output("product", gates_.size()) : Out()),
        products_(call, loop_.row_chunks(), Cell::gate_count * loop_.unit_count),
        carries_(call, loop_.row_chunks(), loop_.unit_count) {}

  void operator()(Context& context) const {
    const Index first_step = first_hidden_ || first_cell_ ? -1 : 0;
    loop_.run(context, first_step, true, [&](Index step, Range rows, Range units, float* hidden) {
      const Index width = round_up(units.size(), lanes);
      if (const Range active_rows = loop_.get_active_sequences(rows, step + 1); active_rows.size() > 0) {
        gemm_cached(products_.get_left_operand(context, step + 1, active_rows, packed_layout_.is_paired,
                                               hidden + loop_.sum_buffer_size),
                    packed_layout_.view_panels(packed_.data()).slice_from(0, units.begin),
                    OutputMatrix{hidden, width}, {active_rows.size(), width, packed_layout_.depth}, nullptr);
      }
      for (Index row = rows.begin; row < rows.end; ++row, hidden += width) {
        step < 0 ? store_initial_gradients(context, row, units, hidden)
                 : run_cells(context, step, row, units, hidden);
      }
    });
  }

 private:
  void store_initial_gradients(const Context& context, Index row, Range units, float* hidden) const {
    const float* carry = carries_.get_row(context, 0, row) + units.begin;
    for (Index position = 0; Cell::has_gated_product && position < units.size(); position += lanes) {
      FullAccess::store(hidden + position,
                        FullAccess::load(hidden + position) + FullAccess::load(carry + position));
    }
    const Index offset = loop_.sequences[row].row * loop_.unit_count + units.begin;
    store_state(hidden, units.size(), first_hidden_, offset);
    store_state(carry, units.size(), first_cell_, offset);
  }

  void run_cells(const Context& context, Index step, Index row, Range units, float* hidden) const {
    const Index unit_count = loop_.unit_count;
    const Sequence sequence = loop_.sequences[row];
    const Index position = sequence.origin + step * loop_.direction;
    const Index prefetch_steps = step > 0 ? -loop_.direction : 0;
    const StepRow<Cell::gate_count, const float> gates(gates_, position, prefetch_steps, unit_count);
    const StepRow<Cell::extra_count, const float> extras(extras_, position, prefetch_steps, unit_count);
    const StepRow<1, const float> sequence_row(sequence_, position, prefetch_steps, unit_count);
    const StepRow<Cell::gate_count, float> input(input_, position, prefetch_steps, unit_count);
    const StepRow<Cell::gate_count, float> product(product_, position, prefetch_steps, unit_count);
    float* product_gradients = products_.get_row(context, step, row);
    float* carry = carries_.get_row(context, 0, row);
    if (step + 1 == sequence.length) {
      load_state(last_, sequence.row * unit_count + units.begin, units.size(), hidden);
      load_state(last_cell_, sequence.row * unit_count + units.begin, units.size(), carry + units.begin);
    }
    for_each_vector(units, [&](Index unit, auto access) FASTNN_INLINE_LAMBDA {
      BackwardStep values;
      gates.load(access, unit, values.gate);
      extras.load(access, unit, values.extra);
      values.hidden = Vector(0.0F);
      if (sequence_row) {
        sequence_row.load(access, unit, &values.hidden);
      }
      values.hidden += FullAccess::load(hidden + unit - units.begin);
      values.carry = FullAccess::load(carry + unit);
      Cell::compute_backward(values);
      FullAccess::store(carry + unit, values.carry);
      input.store(access, unit, values.input);
      if constexpr (Cell::has_gated_product) {
        product.store(access, unit, values.product);
      }
      for (int gate = 0; gate < Cell::gate_count; ++gate) {
        access.store(product_gradients + gate * unit_count + unit,
                     Cell::has_gated_product ? values.product[gate] : values.input[gate]);
      }
    });
  }

  In gates_;
  TimeLoop loop_;
  PackedLayout packed_layout_;
  In packed_;  // the transposed recurrent weights, from "pack_matrix"
  In extras_;
  In sequence_;
  In last_;
  In last_cell_;
  Out first_hidden_;
  Out first_cell_;
  Out input_;
  Out product_;
  DoubleBuffer products_;
  DoubleBuffer carries_;
};

template <class Cell>
void register_cell(Registry& registry, const std::string& name) {
  registry[name] = create_kernel<RecurrentForward<Cell>>;
  registry[name + "_gradient"] = create_kernel<RecurrentBackward<Cell>>;
}

}  // namespace

void add_recurrent_kernels(Registry& registry) {
  registry["pack_gates"] = create_pack_gates_kernel;
  register_cell<LstmCell>(registry, "lstm");
  register_cell<GruCell>(registry, "gru");
  register_cell<RnnCell>(registry, "rnn");
}

}  // namespace fastnn::FASTNN_ISA
