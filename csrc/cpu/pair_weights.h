// Each pair's weight. pda_fast/ops/pair_weights.py is the reference implementation.
#pragma once

#include "cpu/simd.h"

namespace pda::PDA_ISA {

struct PairWeights {
  PairWeights(const PlanArgs& request, double* scratch)
      : request(request),
        rows(request.batch.rows),
        classes(request.classes),
        sums{scratch, scratch + classes},
        scales{scratch + 2 * classes, scratch + 3 * classes},
        one(reinterpret_cast<float*>(scratch + 4 * classes) + classes) {
    if (!request.labels) return;
    memset(one - classes, 0, 2 * classes * sizeof(float));
    *one = 1.0f;
  }

  int64_t get_label(int64_t row) const {
    return request.labels && get_domain(row) ? request.labels[row] : -1;
  }
  const float* get_probs(int64_t row) const {
    return get_label(row) < 0 ? request.probs + row * classes : one - get_label(row);
  }
  int get_domain(int64_t row) const { return request.batch.is_source[row]; }
  double get_weight(int64_t row, int64_t k) const { return scales[get_domain(row)][k] * get_probs(row)[k]; }
  double get_class_total(int64_t k) const { return scales[0][k] * sums[0][k] + scales[1][k] * sums[1][k]; }

  struct Damping {
    double strength;  // Not positive, or NaN, if the default class weights are not damped.
    double inverse_totals[2];
  };

  // See compute_class_damping in pda_fast/ops/pair_weights.py.
  Damping compute_damping() const {
    constexpr double kMinDampedOverlap = 0.1, kDampingSlope = 256.0;
    double target = 0.0, source = 0.0, products = 0.0, squares = 0.0;
#pragma omp simd reduction(+ : target, source, products, squares)
    for (int64_t k = 0; k < classes; ++k) {
      target += sums[0][k];
      source += sums[1][k];
      products += sums[0][k] * sums[1][k];
      squares += sums[0][k] * sums[0][k];
    }
    if (target == 0.0 || source == 0.0) return {};
    const double overlap = (products / (target * source) - 1.0 / classes) * (target * target) / squares;
    return {kDampingSlope * (overlap - kMinDampedOverlap), {1.0 / target, 1.0 / source}};
  }

  // Sets `scales`, so that a pair's weight is scales[domain][class] * probability, and initializes
  // loss_stats.
  PlanStatus compute_scales(float* loss_stats) {
    memset(sums[0], 0, 2 * classes * sizeof(double));
    int negative = 0;
    int64_t target_rows = 0;
    for (int64_t row = 0; row < rows; ++row) {
      if (get_label(row) >= classes) return PlanStatus::unknown_label;
      const float* probs = get_probs(row);
      double* sum = sums[get_domain(row)];
      target_rows += !get_domain(row);
#pragma omp simd reduction(| : negative)
      for (int64_t k = 0; k < classes; ++k) {
        sum[k] += probs[k];
        negative |= probs[k] < 0.0f;
      }
    }
    if (negative) return PlanStatus::negative_probs;
    const double per_target = 1.0 / max(target_rows, 1), per_row = 1.0 / max(rows, 1);
    const double uniform = request.balance_domains && !target_rows ? 1.0 / classes : 0.0;
    const Damping damping = request.balance_domains && !request.class_weights ? compute_damping() : Damping{};
    double target = 0.0, source = 0.0;
    for (int64_t k = 0; k < classes; ++k) {
      double gamma = request.class_weights ? request.class_weights[k] : sums[0][k] * per_target + uniform;
      if (damping.strength > 0.0) {
        const double divisor = 1.0 + damping.strength * (sums[0][k] * damping.inverse_totals[0] +
                                                         sums[1][k] * damping.inverse_totals[1]);
        gamma /= divisor * divisor;
      }
      if (gamma < 0.0) return PlanStatus::negative_class_weights;
      scales[0][k] = scales[1][k] = gamma * per_row;
      target += scales[0][k] * sums[0][k];
      source += scales[1][k] * sums[1][k];
    }
    totals[0] = target;
    totals[1] = source;
    for (int domain = 0; domain < 2; ++domain) {
      if (!request.balance_domains || totals[domain] == 0.0) continue;
      const double rescale = 0.5 / totals[domain];
      for (int64_t k = 0; k < classes; ++k) scales[domain][k] *= rescale;
      totals[domain] *= rescale;
    }
    loss_stats[kLoss] = loss_stats[kCorrectWeight] = loss_stats[kPlannedWeight] = 0.0f;
    loss_stats[kTargetWeight] = static_cast<float>(totals[0]);
    loss_stats[kSourceWeight] = static_cast<float>(totals[1]);
    return PlanStatus::ok;
  }

  const PlanArgs& request;
  const int64_t rows, classes;
  // By domain: target, then source.
  double* sums[2];
  double* scales[2];
  float* one;  // A 1 with `classes` zeros on each side, so `one - label` is a one-hot row.
  double totals[2] = {};
};

}  // namespace pda::PDA_ISA
