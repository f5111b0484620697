#include <pybind11/pybind11.h>

void bind_assignment(pybind11::module_&) {}
