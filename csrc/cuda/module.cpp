// pda_fast._cuda: the CUDA kernels, used only by pda_fast/ops/cuda.py.
#include <stdexcept>
#include <string>

#include "common/from_python.h"
#include "cuda/kernels.h"

namespace pda::cuda {
namespace {

LaunchContext read_launch_context(const py::tuple& device_and_stream, py::handle pass_args) {
  return {device_and_stream[0].cast<int>(), device_and_stream[1].cast<uintptr_t>(),
          get_extent(pass_args.PDA_FIELD(factors).PDA_FIELD(logit_grads), 0)};
}

void check_launch(const char* error) {
  if (!error) return;
  throw std::runtime_error(
      std::string("pda_fast's CUDA kernels failed to launch: ") + error +
      ". Rebuild them with an nvcc that suits this GPU and driver, or use backend=\"triton\".");
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  module.def("runs_on", supports_device);
  module.def("run_pass", [](py::tuple device_and_stream, py::handle discriminators, py::handle pass_args,
                            bool need_preactivation_grads, py::handle feature_grad, py::handle loss_stats) {
    const OwnedDiscriminators layers(discriminators);
    check_launch(run_pass(read_launch_context(device_and_stream, pass_args), layers,
                          read_pass(pass_args, need_preactivation_grads, feature_grad, loss_stats)));
  });
  module.def("apply_update", [](py::tuple device_and_stream, py::handle discriminators, py::handle pass_args,
                                py::handle step, bool every_class) {
    const OwnedDiscriminators layers(discriminators);
    check_launch(apply_update(read_launch_context(device_and_stream, pass_args), layers,
                              read_pass_args(pass_args), get_address<Step>(step), every_class));
  });
}

}  // namespace pda::cuda
