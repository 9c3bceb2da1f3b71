// The boundary between the driver, built once, and the kernels, built once per instruction set.
#pragma once

#include "common/kernel_args.h"
#include "common/lazy_sgd.h"
#include "common/number_formats.h"

namespace pda {

// Linear discriminators are computed this many classes at a time, as the units of one layer.
constexpr int64_t kLinearGroup = 128;

// A class's pairs go through all layers this many at a time, so that their factors stay in L2.
constexpr int64_t kPairBlock = 256;

// Rows of the factor matrix and of scratch matrices start on cache lines.
PDA_SHARED int64_t pad_to_line(int64_t floats) { return (floats + 15) / 16 * 16; }

PDA_SHARED int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
PDA_SHARED int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
PDA_SHARED int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Range {
  int64_t begin, end;
};

struct PlanArgs {
  BatchInputs batch;
  int64_t in_features, classes;
  const float* probs;          // [rows, classes]
  const float* class_weights;  // Null for the mean over the target rows.
  const int64_t* labels;       // Null, or each source row's class; negative where unknown.
  const int64_t* seed;
  bool balance_domains, skip_negligible;
  int64_t pairs_per_sample;  // 0 for exact.
};

PDA_SHARED int64_t get_pair_capacity(const PlanArgs& request) {
  const int64_t max_per_row = request.pairs_per_sample ? request.pairs_per_sample : request.classes;
  return request.batch.rows * min(max_per_row, request.classes);
}

enum class PlanStatus { ok, negative_probs, negative_class_weights, unknown_label };

// One task of a pass: the pairs in `pairs` whose row is in `rows`, and their partial sums.
struct PassTask {
  Range pairs, rows;
  float* feature_grad;  // [rows.end - rows.begin, grad_stride], zeroed by the kernel; null if not needed.
  int64_t grad_stride;
  double loss_stats[kLossStatsSize];
};

// The consumer of the parameter gradients, which receives them a row at a time.
struct Sink {
  enum Kind { store, square_sum, update } kind;
  const Layer* gradients;  // For `store`: the tensors to write.
  float scale;             // For `store`.
  bool bypass_cache;       // For `store`.
  Step step;               // For `update`.
  bool every_class;        // For `update`: also write the classes that have no pairs.
  double* squares;         // For `square_sum`: accumulated, per weight tensor and then per bias tensor.
};

// Classes `classes` (one, unless linear), and the `part`-th of `parts` slices of each of their layers.
struct GradientTask {
  Range classes;
  int part, parts;
};

struct TypedBuffer {
  void* data;
  Dtype dtype;
};

// Optional bfloat16 copies of the features, which make the first layer's forward use bfloat16 dot products.
using PackedFeatures = const BFloat16*;

struct Kernels {
  void (*convert)(TypedBuffer src, TypedBuffer dst, int64_t count, float factor);
  // to[c * to_stride + r] = from[r * from_stride + c], for r < rows and c < columns.
  void (*transpose_matrix)(const float* src, int64_t from_stride, float* dst, int64_t to_stride, int64_t rows,
                           int64_t columns);
  int64_t (*get_scratch_bytes)(const Discriminators&, int64_t rows);
  // `scratch` holds 5 doubles per class.
  PlanStatus (*plan_pairs)(const PlanArgs&, const Pairs&, float* loss_stats, double* scratch);
  void (*run_pass)(const Discriminators&, const Pass&, PackedFeatures, PassTask&, char* scratch);
  // Writes out[rows, classes] of the [batch rows, class count] matrix `out`. At most kPairBlock rows.
  void (*compute_logits)(const Discriminators&, const Pass&, PackedFeatures, Range classes, Range rows,
                         TypedBuffer out, char* scratch);
  void (*compute_gradients)(const Discriminators&, const Pass&, const GradientTask&, const Sink&,
                            char* scratch);
};

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

}  // namespace pda
