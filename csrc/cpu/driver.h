// Splits the work between threads, and owns their scratch memory.
#pragma once

#include "cpu/kernels.h"

namespace pda {

struct ExecutionContext {
  const Kernels& kernels;
  int threads;
  bool use_bfloat16_dot;  // Multiply bfloat16 parameters in pairs, as AVX512-BF16 does.
};

PlanStatus plan_pairs(const ExecutionContext& context, const PlanArgs& request, const Pairs& pairs,
                      float* loss_stats);

void run_pass(const ExecutionContext& context, const Discriminators& discriminators, const Pass& pass);

// to = factor * from, for `count` elements.
void convert(const ExecutionContext& context, TypedBuffer src, TypedBuffer dst, int64_t count, float factor);

// Transposes each of `count` contiguous [rows, columns] matrices.
void transpose_matrices(const ExecutionContext& context, const float* src, float* dst, int64_t count,
                        int64_t rows, int64_t columns);

// Writes the [rows, classes] matrix `out`. Of `pass`, reads the batch, the dropout, pairs.classes and
// factors.row_stride.
void compute_logits(const ExecutionContext& context, const Discriminators& discriminators, const Pass& pass,
                    TypedBuffer out);

void compute_gradients(const ExecutionContext& context, const Discriminators& discriminators,
                       const Pass& pass, Sink sink);

}  // namespace pda
