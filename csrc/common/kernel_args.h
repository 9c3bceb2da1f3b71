// Kernel arguments. They mirror the tuples in pda_fast/ops/kernel_args.py, with pointers for tensors.
#pragma once

#include <cstdint>

// Static, so that the linker never substitutes one instruction set's copy of a function for another's.
#ifdef __CUDACC__
#define PDA_SHARED static __host__ __device__ __forceinline__
#else
#define PDA_SHARED [[maybe_unused]] static inline __attribute__((always_inline))
#endif

namespace pda {

enum class Dtype : int { float32 = 0, bfloat16 = 1, float16 = 2 };

// One layer of every discriminator.
struct Layer {
  void* weight;           // [classes, out, in]
  void* bias;             // [classes, out]
  void* weight_momentum;  // Null without momentum.
  void* bias_momentum;
  int64_t in, out;
  int64_t activations, preactivation_grads;  // First columns in the factor matrix; hidden layers only.
};

struct Discriminators {
  const Layer* layers;
  int depth;
  Dtype dtype;
  double* pending;    // [classes, 2, 2] maps from stored to current (weight, momentum); null if not lazy.
  bool has_bit_mask;  // The factors hold one bit per unit of the last hidden layer, instead of its two rows.
};

// The (row, class) pairs to compute, listed by class, rows ascending.
struct Pairs {
  int64_t* offsets;  // [classes + 1]
  int32_t* rows;
  float* weights;  // If null, a pass writes the pairs' logits to Factors::logit_grads.
  int64_t classes;
};

struct BatchInputs {
  const void* features;  // [rows, in]
  const bool* is_source;
  int64_t rows;
};

// Row p belongs to pair offsets[0] + p.
// A layer's gradient is the sum over pairs of logit_grad * preactivation_grads^T * inputs.
struct Factors {
  void* matrix;  // Each hidden layer's activations, and d logit / d pre-activation.
  int64_t row_stride;
  float* logit_grads;  // d loss / d logit
};

struct Dropout {
  const int64_t* seed;
  int64_t first_class;
  uint32_t cutoff;  // The dropout rate times 2^32; a multiple of 2^16.
  float scale;
};

// One fused pass: forward, weighted BCE and optionally backward.
struct Pass {
  BatchInputs batch;
  Pairs pairs;
  Factors factors;
  Dropout dropout;
  bool need_preactivation_grads;
  float* feature_grad;  // [rows, in], accumulated; null if not needed.
  float* loss_stats;    // Accumulated; indexed by LossStat.
};

enum LossStat { kLoss, kCorrectWeight, kPlannedWeight, kSourceWeight, kTargetWeight, kLossStatsSize };

}  // namespace pda
