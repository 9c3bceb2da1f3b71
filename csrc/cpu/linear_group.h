// A group of linear discriminators, treated as one layer with a unit per class over the rows that they use.
#pragma once

#include "cpu/layer_products.h"

namespace pda::PDA_ISA {

// Returns the first pair in `range` whose row is at least `row`.
PDA_SHARED int64_t find_first_pair(const Pairs& pairs, Range range, int64_t row) {
  while (range.begin < range.end) {
    const int64_t middle = (range.begin + range.end) / 2;
    if (pairs.rows[middle] < row) {
      range.begin = middle + 1;
    } else {
      range.end = middle;
    }
  }
  return range.begin;
}

// Returns the pairs of class `class_index` that belong to `task`. If there are none, begin == end.
PDA_SHARED Range get_task_pairs(const Pass& pass, const PassTask& task, int64_t class_index) {
  const int64_t* offsets = pass.pairs.offsets + class_index;
  const int64_t begin = max(offsets[0], task.pairs.begin);
  const Range range{begin, max(begin, min(offsets[1], task.pairs.end))};
  if (task.rows.end - task.rows.begin == pass.batch.rows) return range;
  return {find_first_pair(pass.pairs, range, task.rows.begin),
          find_first_pair(pass.pairs, range, task.rows.end)};
}

struct LinearGroup {
  // Selects the pairs of `classes` that belong to `task`, and lists their rows in workspace.row_of_slot.
  LinearGroup(const Discriminators& discriminators, const Pass& pass, Range classes, const PassTask& task,
              Workspace& workspace)
      : weights{&discriminators, discriminators.layers, classes.begin, classes.end - classes.begin, true},
        grid{workspace.grid, Workspace::kGridStride, 0},
        pass(pass),
        slot_of_row(workspace.slot_of_row) {
    memset(slot_of_row + task.rows.begin, 0, (task.rows.end - task.rows.begin) * sizeof(int32_t));
    for (int64_t unit = 0; unit < weights.out; ++unit) {
      unit_pairs[unit] = get_task_pairs(pass, task, classes.begin + unit);
      pair_count += unit_pairs[unit].end - unit_pairs[unit].begin;
    }
    for_each_pair([used = slot_of_row](int64_t, int64_t, int32_t row) { used[row] = 1; });
    for (int64_t row = task.rows.begin; row < task.rows.end; ++row) {
      if (!slot_of_row[row]) continue;
      workspace.row_of_slot[grid.count] = static_cast<int32_t>(row);
      slot_of_row[row] = static_cast<int32_t>(grid.count++);
    }
  }

  // Calls body(unit, pair, row) for each pair.
  template <class Body>
  void for_each_pair(Body body) const {
    const int32_t* const rows = pass.pairs.rows;
    for (int64_t unit = 0; unit < weights.out; ++unit) {
      const Range pairs = unit_pairs[unit];
      for (int64_t p = pairs.begin; p < pairs.end; ++p) body(unit, p, rows[p]);
    }
  }

  void fill_grid_with_logit_grads() const {
    memset(grid.data, 0, grid.count * grid.row_stride * sizeof(float));
    const float* logit_grads = pass.factors.logit_grads;
    const int64_t first = pass.pairs.offsets[0];
    for_each_pair([=, out = grid, slots = slot_of_row](int64_t unit, int64_t p, int32_t row) {
      out[slots[row]][unit] = logit_grads[p - first];
    });
  }

  WeightView weights;
  Block grid;
  int64_t pair_count = 0;
  Range unit_pairs[kLinearGroup];
  const Pass& pass;
  int32_t* slot_of_row;
};

}  // namespace pda::PDA_ISA
