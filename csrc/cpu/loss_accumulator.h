// Sums over millions of pairs: float32 lanes for speed, flushed to float64 before they lose precision.
#pragma once

#include "common/bce.h"
#include "cpu/simd.h"

namespace pda::PDA_ISA {

class LossAccumulator {
 public:
  __attribute__((always_inline)) void add(const BceTerms<Vec>& bce, Vec weight) {
    lanes[kLoss] += bce.loss;
    lanes[kCorrectWeight] += bce.correct;
    lanes[kPlannedWeight] += weight;
    if (++additions % 32 == 0) flush_lanes();
  }

  template <class Number>
  void add_to(Number* loss_stats) {
    flush_lanes();
    for (int entry = 0; entry < kEntries; ++entry) loss_stats[entry] += static_cast<Number>(totals[entry]);
  }

 private:
  static constexpr int kEntries = kPlannedWeight + 1;

  __attribute__((always_inline)) void flush_lanes() {
    PDA_UNROLL for (int entry = 0; entry < kEntries; ++entry) {
      totals[entry] += sum_lanes(lanes[entry]);
      lanes[entry] = Vec{};
    }
  }

  Vec lanes[kEntries] = {};
  double totals[kEntries] = {};
  int64_t additions = 0;
};

}  // namespace pda::PDA_ISA
