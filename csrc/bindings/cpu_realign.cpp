#include <pybind11/pybind11.h>

void bind_realign(pybind11::module_&) {}
