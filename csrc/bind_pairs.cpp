#include <pybind11/pybind11.h>

void bind_pairs(pybind11::module_&) {}
