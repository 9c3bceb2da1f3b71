// Compiled once per instruction set, into the namespace that PDA_ISA names.
#include "cpu/fused_pass.h"
#include "cpu/pair_plan.h"
#include "cpu/parameter_gradients.h"

namespace pda::PDA_ISA {

static void convert(TypedBuffer src, TypedBuffer dst, int64_t count, float factor) {
  dispatch_dtype(src.dtype, [&](auto from_type) {
    dispatch_dtype(dst.dtype, [&](auto to_type) {
      scale_into(static_cast<decltype(to_type)*>(dst.data), static_cast<const decltype(from_type)*>(src.data),
                 count, factor);
    });
  });
}

static void transpose_matrix(const float* src, int64_t from_stride, float* dst, int64_t to_stride,
                             int64_t rows, int64_t columns) {
  // Strides are often powers of two, so each source and destination line is accessed only once.
  alignas(64) float tile[16][16];
  for (int64_t row = 0; row < rows; row += 16) {
    for (int64_t column = 0; column < columns; column += 16) {
      const int64_t height = min(16, rows - row);
      const int64_t width = min(16, columns - column);
      for (int64_t r = 0; r < height; r += kLanes) {
        for (int64_t c = 0; c < width; c += kLanes) {
          Vec square[kLanes];
          PDA_UNROLL for (int i = 0; i < kLanes; ++i) {
            square[i] =
                r + i < height ? load(src + (row + r + i) * from_stride + column + c, width - c) : Vec{};
          }
          transpose(square);
          PDA_UNROLL for (int i = 0; i < kLanes; ++i) store(&tile[c + i][r], square[i]);
        }
      }
      for (int64_t c = 0; c < width; ++c) {
        float* const line = dst + (column + c) * to_stride + row;
        for_each_vector(height, [&](int64_t r, int64_t lanes) { store(line + r, load(&tile[c][r]), lanes); });
      }
    }
  }
}

static int64_t get_scratch_bytes(const Discriminators& discriminators, int64_t rows) {
  return Workspace(discriminators, rows, nullptr).bytes;
}

static PlanStatus plan_pairs(const PlanArgs& request, const Pairs& pairs, float* loss_stats,
                             double* scratch) {
  return Planner(request, pairs, scratch).run(loss_stats);
}

static void run_pass(const Discriminators& discriminators, const Pass& pass, PackedFeatures packed,
                     PassTask& task, char* scratch) {
  FusedPass(discriminators, pass, packed, scratch).run(task);
}

static void compute_logits(const Discriminators& discriminators, const Pass& pass, PackedFeatures packed,
                           Range classes, Range rows, TypedBuffer out, char* scratch) {
  FusedPass(discriminators, pass, packed, scratch).compute_logits(classes, rows, out);
}

static void compute_gradients(const Discriminators& discriminators, const Pass& pass,
                              const GradientTask& task, const Sink& request, char* scratch) {
  Workspace workspace(discriminators, pass.batch.rows, scratch);
  if (request.kind == Sink::square_sum) {
    SquareSumSink sink{pass.pairs.offsets, request.squares, discriminators.depth};
    return compute_gradient_task(discriminators, pass, task, sink, workspace);
  }
  dispatch_dtype(discriminators.dtype, [&](auto type) {
    if (request.kind == Sink::store) {
      StoreSink<decltype(type)> sink{request.gradients, request.scale, request.bypass_cache};
      compute_gradient_task(discriminators, pass, task, sink, workspace);
    } else {
      UpdateSink<decltype(type)> sink{request, pass.pairs.offsets, discriminators};
      compute_gradient_task(discriminators, pass, task, sink, workspace);
    }
  });
}

const Kernels kernels{convert,  transpose_matrix, get_scratch_bytes, plan_pairs,
                      run_pass, compute_logits,   compute_gradients};

}  // namespace pda::PDA_ISA
