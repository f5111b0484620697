// g2n2_ext._C: kernels that take addresses and sizes. Python checks every tensor before it gets here.
#include <pybind11/pybind11.h>

#include "isa.h"

namespace py = pybind11;

void bind_layout(py::module_& module);
void bind_pairs(py::module_& module);
void bind_assignment(py::module_& module);
void bind_edit(py::module_& module);

namespace {

// The instruction sets that this build holds and this processor runs, best first.
py::dict instruction_sets() {
  py::dict sets;
#ifdef G2N2_X86
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    sets["avx512"] = int(g2n2::Isa::avx512);
  if (avx2) sets["avx2"] = int(g2n2::Isa::avx2);
#endif
  sets["baseline"] = int(g2n2::Isa::baseline);
  return sets;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.attr("instruction_sets") = instruction_sets();
  module.attr("compiler") = __VERSION__;
  module.attr("cuda_note") = G2N2_CUDA_NOTE;
#ifdef G2N2_CUDA
  module.attr("has_cuda") = true;
#else
  module.attr("has_cuda") = false;
#endif
#ifdef _OPENMP
  module.attr("has_openmp") = true;
#else
  module.attr("has_openmp") = false;
#endif
  bind_layout(module);
  bind_pairs(module);
  bind_assignment(module);
  bind_edit(module);
}
