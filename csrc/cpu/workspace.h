// One thread's scratch memory, partitioned from a block that the driver owns.
#pragma once

#include "cpu/micro_kernels.h"

namespace pda::PDA_ISA {

// Gradients are summed for this many units at a time.
constexpr int64_t kUnitBlock = 256;

// Size of the staging buffer for finished gradient rows.
constexpr int64_t kStagedFloats = 2048;

// Size of the buffer in which a gradient accumulates over several panels of pairs. It stays in L2.
constexpr int64_t kPartialSumFloats = 32768;

struct ActiveUnit {
  int32_t unit;
  uint32_t rows;  // A mask over a block of at most 32 rows.
};

struct Workspace {
  // With a null `block`, only `bytes` is meaningful.
  Workspace(const Discriminators& discriminators, int64_t batch_rows, char* block) : block(block) {
    int64_t max_width = kUnitBlock;
    for (int l = 0; l < discriminators.depth; ++l) {
      max_width = max(max_width, pad_to_line(discriminators.layers[l].in));
    }
    const bool is_linear = discriminators.depth == 1;
    const int64_t height = pad_to_line(batch_rows);
    const int64_t block_height = is_linear ? height : min(height, kPairBlock);
    const int64_t words = ceil_div(max_width, 64);
    row_mask_stride = block_height + 32;
    last_stride = pad_to_line(discriminators.layers[discriminators.depth - 1].in) | 16;
    assign_array(panel, max(kPanelFloats, kMaskedPanelFloats));
    assign_array(row, max(max_width, kStagedFloats));
    assign_array(weight_row, max_width);
    assign_array(bias, max_width);
    assign_array(head, max_width);
    assign_array(head_grad, kUnitBlock);
    assign_array(sums, kPartialSumFloats + 16 * kUnitBlock);
    assign_array(masks, max(words * block_height, ceil_div(height, 64) * kUnitBlock));
    assign_array(row_masks, 2 * words * row_mask_stride);
    assign_array(active_units, max_width + 1);
    assign_array(inputs, height);
    assign_array(outputs, block_height);
    assign_array(logits, block_height);
    assign_array(signs, block_height);
    assign_array(last_activations, discriminators.has_bit_mask ? block_height * last_stride : 0);
    assign_array(slot_of_row, is_linear ? height : 0);
    assign_array(row_of_slot, block_height);
    assign_array(grid, is_linear ? height * kGridStride : 0);
  }

  // For each row, a mask of the units 32 * word to 32 * word + 31 that the forward product must compute.
  uint32_t* get_row_masks(int64_t word) const { return row_masks + word * row_mask_stride; }

  static constexpr int64_t kGridStride = kLinearGroup + 16;

  char* block;
  int64_t bytes = 0;
  float *panel, *row, *weight_row, *bias, *sums;
  float *head, *head_grad;  // The output layer's weights, and their gradient for a block of units.
  uint64_t* masks;
  uint32_t* row_masks;
  int64_t row_mask_stride;
  ActiveUnit* active_units;
  const float** inputs;
  float** outputs;
  float *logits, *signs;
  float* last_activations;  // The last hidden layer's, when the factors keep only their bit mask.
  int64_t last_stride;
  int32_t *slot_of_row, *row_of_slot;  // The rows that a group of linear classes uses.
  float* grid;                         // Linear only: [slots, classes] logits, then logit_grads.

 private:
  template <class T>
  void assign_array(T*& array, int64_t count) {
    array = block ? reinterpret_cast<T*>(block + bytes) : nullptr;
    bytes += ceil_div(count * static_cast<int64_t>(sizeof(T)), 64) * 64;
  }
};

}  // namespace pda::PDA_ISA
