// Selects the pairs to compute: all except the negligible ones, or a sample.
#pragma once

#include <cmath>

#include "common/hash.h"
#include "cpu/pair_weights.h"

namespace pda::PDA_ISA {

class Planner : PairWeights {
 public:
  Planner(const PlanArgs& request, const Pairs& pairs, double* scratch)
      : PairWeights(request, scratch), pairs(pairs) {}

  PlanStatus run(float* loss_stats) {
    if (const PlanStatus status = compute_scales(loss_stats); status != PlanStatus::ok) return status;
    const double total = totals[0] + totals[1];
    // A NaN or an infinity in the inputs must propagate to the loss, even from a skipped pair.
    const bool finite = total - total == 0.0 && features_are_finite();
    if (!finite) loss_stats[kLoss] = NAN;
    pairs.offsets[0] = 0;
    if (!finite || total == 0.0) {
      memset(pairs.offsets, 0, (classes + 1) * sizeof(int64_t));
    } else if (request.pairs_per_sample) {
      sample_pairs(total / (static_cast<double>(request.pairs_per_sample) * rows));
    } else {
      list_pairs_above(request.skip_negligible ? find_negligible_threshold(total) : 0.0);
    }
    return PlanStatus::ok;
  }

 private:
  static constexpr double kProbabilityScale = 4294967296.0;

  bool features_are_finite() const {
    const float* features = static_cast<const float*>(request.batch.features);
    Ints non_finite = {};
    for_each_vector(rows * request.in_features, [&](int64_t i, int64_t lanes) {
      non_finite |= load(features + i, lanes) * 0.0f != 0.0f;
    });
    return !to_bitmask(non_finite);
  }

  double sum_weights_below(double threshold) const {
    double total = 0.0;
    for (int64_t row = 0; row < rows; ++row) {
      const float* probs = get_probs(row);
      const double* scale = scales[get_domain(row)];
      double sum = 0.0;
#pragma omp simd reduction(+ : sum)
      for (int64_t k = 0; k < classes; ++k) {
        const double weight = scale[k] * probs[k];
        sum += weight < threshold ? weight : 0.0;
      }
      total += sum;
    }
    return total;
  }

  // The largest budget / 2^j below which the weights add up to at most the budget.
  double find_negligible_threshold(double total) const {
    const double budget = total * 0x1p-24;
    if (sum_weights_below(budget) <= budget) return budget;
    int low = 0, high = 64 - __builtin_clzll(rows * classes);
    while (high - low > 1) {
      const int exponent = (low + high) / 2;
      (sum_weights_below(ldexp(budget, -exponent)) <= budget ? high : low) = exponent;
    }
    return ldexp(budget, -high);
  }

  void list_pairs_above(double threshold) const {
    const double min_weight = threshold > 0.0 ? threshold : 0x1p-1022;
    // Local copies, since the compiler must assume that every store changes the members.
    const float* const probs = request.probs;
    const bool* const is_source = request.batch.is_source;
    const bool has_labels = request.labels != nullptr;
    const int64_t class_count = classes;
    int32_t* const pair_rows = pairs.rows;
    float* const pair_weights = pairs.weights;
    int64_t count = 0;
    for (int64_t k = 0; k < classes; ++k) {
      const double class_scales[2] = {scales[0][k], scales[1][k]};
      const int64_t end = 2.0 * get_class_total(k) < min_weight ? 0 : rows;
      // Every pair is written, and overwritten unless it is kept: a branch here would be unpredictable.
      for (int64_t row = 0; row < end; ++row) {
        const float probability = has_labels ? get_probs(row)[k] : probs[row * class_count + k];
        const double value = class_scales[is_source[row]] * probability;
        pair_rows[count] = static_cast<int32_t>(row);
        pair_weights[count] = static_cast<float>(value);
        count += value >= min_weight;
      }
      pairs.offsets[k + 1] = count;
    }
  }

  static double compute_inclusion_probability(double weight, double per_weight) {
    const double scaled = weight * per_weight;
    return __builtin_floor(scaled < kProbabilityScale ? scaled : kProbabilityScale);
  }

  // Systematic sampling in 32-bit fixed point: a pair is drawn where the running sum of the inclusion
  // probabilities crosses a multiple of 2^32.
  void sample_pairs(double tau) const {
    const double per_weight = kProbabilityScale / tau;
    double* class_probabilities = sums[0];  // Integers, so their sums are exact in any order.
    memset(class_probabilities, 0, classes * sizeof(double));
    for (int64_t row = 0; row < rows; ++row) {
      const float* probs = get_probs(row);
      const double* scale = scales[get_domain(row)];
#pragma omp simd
      for (int64_t k = 0; k < classes; ++k)
        class_probabilities[k] += compute_inclusion_probability(scale[k] * probs[k], per_weight);
    }
    int64_t position = derive_seed_key(*request.seed), count = 0;
    for (int64_t k = 0; k < classes; ++k) {
      const int64_t end = position + static_cast<int64_t>(class_probabilities[k]);
      for (int64_t row = 0; row < rows && count < min(end >> 32, get_pair_capacity(request)); ++row) {
        const double value = get_weight(row, k);
        position += static_cast<int64_t>(compute_inclusion_probability(value, per_weight));
        if (position >> 32 <= count) continue;
        pairs.rows[count] = static_cast<int32_t>(row);
        pairs.weights[count++] = static_cast<float>(value > tau ? value : tau);
      }
      position = end;
      pairs.offsets[k + 1] = count;
    }
  }

  const Pairs& pairs;
};

}  // namespace pda::PDA_ISA
