// The microkernel for at most `max_grouped_rows` rows, whose tiles span several panels of B.
//
// One panel gives so few rows too few independent sums to hide the latency of an FMA. It is also a single
// stream, with which a core reaches only a part of its memory bandwidth. The sums are those of microkernel.h,
// bit for bit.
#pragma once

#include "gemm/microkernel.h"

namespace fastnn::FASTNN_ISA {

constexpr Index max_grouped_rows = panel_rows / 2;

// Computes leading columns of C without the epilogue, and returns their count, which is a multiple of the
// panel width. It is zero if the shape is not profitable, or if the epilogue reads C.
Index multiply_panel_groups(const StridedMatrix& a, const PanelMatrix& b, const OutputMatrix& c,
                            const GemmShape& shape);

}  // namespace fastnn::FASTNN_ISA
