// pda_fast._cpu: the CPU kernels, used only by pda_fast/ops/cpu.py.
#include <pybind11/stl.h>

#include <algorithm>
#include <string>
#include <tuple>
#include <utility>

#include "common/from_python.h"
#include "cpu/driver.h"

namespace pda {
namespace {

// The instruction sets that this processor has, best first.
std::vector<std::pair<std::string, const Kernels*>> detect_instruction_sets() {
  std::vector<std::pair<std::string, const Kernels*>> supported;
#ifdef PDA_X86
  __builtin_cpu_init();
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    supported.emplace_back("avx512", &avx512::kernels);
  }
  if (has_avx2) supported.emplace_back("avx2", &avx2::kernels);
#endif
  supported.emplace_back("baseline", &baseline::kernels);
  return supported;
}

const auto instruction_sets = detect_instruction_sets();

// (index into instruction_sets, threads, use_bfloat16_dot)
using ContextArgs = std::tuple<size_t, int, bool>;

ExecutionContext read_context(ContextArgs args) {
  const auto [index, threads, use_bfloat16_dot] = args;
  return {*instruction_sets.at(index).second, threads, use_bfloat16_dot};
}

bool has_bfloat16() {
#ifdef PDA_X86
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// AMD issues bfloat16 dot products at the rate of float32 FMAs. Intel's are slower, and torch uses AMX there.
bool has_fast_bfloat16_dot() {
#ifdef PDA_X86
  return has_bfloat16() && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

TypedBuffer read_typed_buffer(py::handle tensor, int dtype) {
  return {get_address(tensor), static_cast<Dtype>(dtype)};
}

int64_t count_elements(py::handle matrix) { return get_extent(matrix, 0) * get_extent(matrix, 1); }

void copy_inputs(ContextArgs context, py::handle batch, int dtype, py::handle seed, py::handle saved) {
  const BatchInputs inputs = read_batch(batch);
  const py::object features = saved.PDA_FIELD(features), feature_grad = saved.PDA_FIELD(feature_grad);
  convert(read_context(context), read_typed_buffer(batch.PDA_FIELD(features), dtype),
          {get_address(features), Dtype::float32}, count_elements(features), 1.0f);
  std::copy_n(inputs.is_source, inputs.rows, get_address<bool>(saved.PDA_FIELD(is_source)));
  *get_address<int64_t>(saved.PDA_FIELD(seed)) = *get_address<int64_t>(seed);
  std::fill_n(get_address<float>(feature_grad), count_elements(feature_grad), 0.0f);
}

void plan_batch(ContextArgs context, py::handle batch, py::handle weighting, py::handle pairs,
                py::handle loss_stats) {
  const py::object probs = weighting.PDA_FIELD(probs);
  const PlanArgs request{read_batch(batch),
                         get_extent(batch.PDA_FIELD(features), 1),
                         get_extent(probs, 1),
                         get_address<float>(probs),
                         get_address<float>(weighting.PDA_FIELD(class_weights)),
                         get_address<int64_t>(weighting.PDA_FIELD(labels)),
                         get_address<int64_t>(weighting.PDA_FIELD(seed)),
                         weighting.PDA_FIELD(balance_domains).cast<bool>(),
                         weighting.PDA_FIELD(skip_negligible).cast<bool>(),
                         weighting.PDA_FIELD(pairs_per_sample).cast<int64_t>()};
  const PlanStatus status =
      plan_pairs(read_context(context), request, read_pairs(pairs), get_address<float>(loss_stats));
  if (status == PlanStatus::ok) return;
  const char* messages[] = {nullptr, "NEGATIVE_PROBS", "NEGATIVE_CLASS_WEIGHTS", "UNKNOWN_LABEL"};
  const py::module_ kernel_args = py::module_::import("pda_fast.ops.kernel_args");
  throw py::value_error(kernel_args.attr(messages[static_cast<int>(status)]).cast<std::string>());
}

void start_backward(ContextArgs context, py::handle upstream, float reverse, float gain,
                    py::handle loss_stats, py::handle feature_grad, py::handle reversed_grad, int dtype,
                    py::handle scale) {
  const float factor = *get_address<float>(upstream) + 0.0f * get_address<float>(loss_stats)[kLoss];
  *get_address<float>(scale) = factor * gain;
  convert(read_context(context), {get_address(feature_grad), Dtype::float32},
          read_typed_buffer(reversed_grad, dtype), count_elements(feature_grad), -factor * reverse);
}

void prepare_step(py::handle table, double rate, py::handle scale, py::handle overflowed, py::handle step) {
  const double *idle = get_address<double>(table), *constant = idle + 6, *per_rate = idle + 12;
  const bool skip = !overflowed.is_none() && *get_address<float>(overflowed) != 0.0f;
  const double gradient_scale = *get_address<float>(scale);
  double* entries = get_address<double>(step);
  for (int i = 0; i < 6; ++i) {
    entries[i] = skip ? idle[i] : (constant[i] + rate * per_rate[i]) * (i < 4 ? 1.0 : gradient_scale);
  }
}

void run_gradient_sink(ContextArgs context, py::handle discriminators, py::handle pass_args,
                       const Sink& sink) {
  const OwnedDiscriminators layers(discriminators);
  const Pass pass = read_pass_args(pass_args);
  const py::gil_scoped_release gil_release;
  compute_gradients(read_context(context), layers, pass, sink);
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  py::list names;
  for (const auto& instruction_set : instruction_sets) names.append(instruction_set.first);
  module.attr("instruction_sets") = names;

  module.attr("has_bfloat16") = has_bfloat16();
  module.attr("has_fast_bfloat16_dot") = has_fast_bfloat16_dot();

  module.def("transpose_matrices", [](ContextArgs context, py::handle matrices, py::handle out) {
    transpose_matrices(read_context(context), get_address<float>(matrices), get_address<float>(out),
                       get_extent(matrices, 0), get_extent(matrices, 1), get_extent(matrices, 2));
  });
  module.def("copy_inputs", copy_inputs);
  module.def("plan_pairs", plan_batch);
  module.def("run_pass", [](ContextArgs context, py::handle discriminators, py::handle pass_args,
                            bool need_preactivation_grads, py::handle feature_grad, py::handle loss_stats) {
    const OwnedDiscriminators layers(discriminators);
    const Pass pass = read_pass(pass_args, need_preactivation_grads, feature_grad, loss_stats);
    const py::gil_scoped_release gil_release;
    run_pass(read_context(context), layers, pass);
  });
  module.def("compute_logits", [](ContextArgs context, py::handle discriminators, py::handle features,
                                  py::handle dropout, py::handle logits, int dtype) {
    const OwnedDiscriminators layers(discriminators);
    Pass pass = {};
    pass.batch = {get_address(features), nullptr, get_extent(features, 0)};
    pass.pairs.classes = get_extent(logits, 1);
    pass.factors.row_stride = discriminators.PDA_FIELD(layout).PDA_FIELD(row_stride).cast<int64_t>();
    pass.dropout = read_dropout(dropout);
    const TypedBuffer out = read_typed_buffer(logits, dtype);
    const py::gil_scoped_release gil_release;
    compute_logits(read_context(context), layers, pass, out);
  });
  module.def("copy_loss", [](py::handle loss_stats, py::handle loss, float reverse, float gain) {
    float& total = get_address<float>(loss_stats)[kLoss];
    total += 0.0f * reverse + 0.0f * gain;  // NaN unless both are finite.
    *get_address<float>(loss) = total;
  });
  module.def("start_backward", start_backward);
  module.def("store_gradients", [](ContextArgs context, py::handle gradients, py::handle discriminators,
                                   py::handle pass_args, py::handle scale) {
    const OwnedDiscriminators outputs(gradients);
    run_gradient_sink(context, discriminators, pass_args,
                      {Sink::store, outputs.layers, *get_address<float>(scale), false, {}, false, nullptr});
  });
  module.def("compute_square_sums", [](ContextArgs context, py::handle discriminators, py::handle pass_args,
                                       py::handle sums) {
    run_gradient_sink(context, discriminators, pass_args,
                      {Sink::square_sum, nullptr, 1.0f, false, {}, false, get_address<double>(sums)});
  });
  module.def("prepare_step", prepare_step);
  module.def("apply_update", [](ContextArgs context, py::handle discriminators, py::handle pass_args,
                                py::handle step, bool every_class) {
    run_gradient_sink(context, discriminators, pass_args,
                      {Sink::update, nullptr, 1.0f, false, *get_address<Step>(step), every_class, nullptr});
  });
}

}  // namespace pda
