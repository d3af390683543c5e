#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "cpu/compute/api.h"

namespace py = pybind11;
using namespace specdec::compute;

namespace {

using Address = std::uintptr_t;
using Strides = std::array<Index, 3>;

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

// Dtypes and paths travel as the numbers of their enumerators, which convert faster than enum objects.
void call_linear(Address x, Address weight, Address bias, Address out, Index rows, Index columns, Index depth,
                 Index column_stride, Index depth_stride, int dtype, int path, int threads) {
  linear({pointer(x), pointer(weight), pointer(bias), pointer(out), rows, columns, depth, column_stride,
          depth_stride},
         Dtype{dtype}, Path{path}, threads);
}

void call_attend(Address query, Strides query_strides, Address key, Strides key_strides, Address value,
                 Strides value_strides, Address key_pages, Address value_pages, Address out, Address table,
                 Address sinks, Index rows, Index table_width, Index tokens, Index pages, Index query_heads,
                 Index heads, Index dim, Index value_dim, Index window, float scale, float softcap,
                 bool causal, int dtype, int path, int threads) {
  const auto packed = [](Address data, Strides strides) {
    return Packed{pointer(data), strides[0], strides[1]};
  };
  attend({packed(query, query_strides), packed(key, key_strides), packed(value, value_strides),
          pointer(key_pages), pointer(value_pages), pointer(out), pointer<std::int32_t>(table),
          pointer<float>(sinks), rows, table_width, tokens, pages, query_heads, heads, dim, value_dim, window,
          scale, softcap, causal},
         Dtype{dtype}, Path{path}, threads);
}

// It holds addresses only. Its owner keeps the tensors alive.
Layer make_layer(const std::array<std::pair<Address, float>, 4>& norms,
                 const std::array<std::pair<Address, Address>, 7>& projections, Address activations, Index width,
                 Index inner, Index query_heads, Index heads, Index dim, float scale) {
  const auto norm = [&](int i) { return Norm{pointer(norms[i].first), norms[i].second}; };
  const auto by = [&](int i) { return Projection{pointer(projections[i].first), pointer(projections[i].second)}; };
  return {norm(0), norm(1), norm(2), norm(3), by(0), by(1), by(2), by(3), by(4), by(5), by(6),
          pointer(activations), width, inner, query_heads, heads, dim, scale};
}

void call_layer(const Layer& layer, Address x, Address cosines, Address sines, Address key_pages,
                Address value_pages, Address table, Address out, Index tokens, Index pages, Index rows,
                Index table_width, Index window, int dtype, int path, int threads) {
  run_layer(layer,
            {pointer(x), pointer(cosines), pointer(sines), pointer(key_pages), pointer(value_pages),
             pointer<std::int32_t>(table), pointer(out), tokens, pages, rows, table_width, window},
            Dtype{dtype}, Path{path}, threads);
}

}  // namespace

void bind_compute(py::module_& module) {
  module.def("best_path", [] { return static_cast<int>(best_path()); });
  module.def("has_amx", [](int dtype) { return has_amx(Dtype{dtype}); });
  module.def("is_amd", is_amd);
  module.def("linear", call_linear, py::call_guard<py::gil_scoped_release>());
  module.def("attend", call_attend, py::call_guard<py::gil_scoped_release>());
  py::class_<Layer>(module, "WholeLayer", py::module_local())
      .def(py::init(&make_layer))
      .def("run", call_layer, py::call_guard<py::gil_scoped_release>());
}
