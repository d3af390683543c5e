#include <pybind11/pybind11.h>

void bind_realign(pybind11::module_& module);
void bind_compute(pybind11::module_& module);
void bind_state(pybind11::module_& module);
void bind_quantized(pybind11::module_& module);

PYBIND11_MODULE(_cpu, module) {
  bind_realign(module);
  bind_compute(module);
  bind_state(module);
  bind_quantized(module);
}
