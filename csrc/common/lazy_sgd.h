// SGD as a linear map on (weight, momentum), so that an idle class can defer its updates.
#pragma once

#include "common/kernel_args.h"

namespace pda {

// (weight, momentum) <- map * (weight, momentum) + gain * gradient. See pda_fast/optim/step_table.py.
struct Step {
  double map[4];
  double gain[2];
};

// A step skipped for overflow has zero gain, and its gradient must not be read: 0 * inf is NaN.
PDA_SHARED bool uses_gradient(const Step& step) { return step.gain[0] != 0.0 || step.gain[1] != 0.0; }

// Returns the map that applies a class's pending steps, then `step`.
PDA_SHARED Step compose_with_pending(const Step& step, const double* pending) {
  const double* a = step.map;
  return {{a[0] * pending[0] + a[1] * pending[2], a[0] * pending[1] + a[1] * pending[3],
           a[2] * pending[0] + a[3] * pending[2], a[2] * pending[1] + a[3] * pending[3]},
          {step.gain[0], step.gain[1]}};
}

// Call after writing the parameters. Resets `pending` to the identity if `updated`, or appends `step`.
PDA_SHARED void advance_pending(const Step& step, bool updated, double* pending) {
  const Step total = compose_with_pending(step, pending);
  for (int i = 0; i < 4; ++i) pending[i] = updated ? (i % 3 == 0) : total.map[i];
}

// A Step in float32. Weight decay puts `weight_scale` within a few ulps of 1, so its residual is stored too.
struct Update {
  float weight_scale, weight_scale_residual, momentum_to_weight, weight_gain;
  float weight_to_momentum, momentum_scale, momentum_gain;
};

PDA_SHARED Update round_step(const Step& step) {
  const float weight_scale = static_cast<float>(step.map[0]);
  return {weight_scale,
          static_cast<float>(step.map[0] - weight_scale),
          static_cast<float>(step.map[1]),
          static_cast<float>(step.gain[0]),
          static_cast<float>(step.map[2]),
          static_cast<float>(step.map[3]),
          static_cast<float>(step.gain[1])};
}

// `Value` is float or a vector of floats.
template <class Value>
PDA_SHARED void apply_update(const Update& update, Value gradient, Value& weight, Value& momentum) {
  const Value change = update.weight_scale_residual * weight + update.momentum_to_weight * momentum +
                       update.weight_gain * gradient;
  momentum =
      update.weight_to_momentum * weight + update.momentum_scale * momentum + update.momentum_gain * gradient;
  weight = update.weight_scale * weight + change;
}

// The current weight is weight_factor * stored weight + momentum_factor * stored momentum.
struct PendingBlend {
  float weight_factor, momentum_factor;
};

PDA_SHARED PendingBlend get_pending_blend(const double* pending, int64_t class_index) {
  if (!pending) return {1.0f, 0.0f};
  return {static_cast<float>(pending[4 * class_index]), static_cast<float>(pending[4 * class_index + 1])};
}

}  // namespace pda
