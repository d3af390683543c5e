#include <pybind11/pybind11.h>

void bind_compute(pybind11::module_&) {}
