#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "cpu/int8/api.h"

namespace py = pybind11;
using namespace specdec::int8;

namespace {

using Address = std::uintptr_t;
// The fields of the structs in api.h, in their order.
using WeightFields = std::tuple<Address, Address, Address, Index, Index>;
using NormFields = std::pair<Address, float>;
using LayerFields = std::tuple<std::array<NormFields, 4>, std::array<std::vector<WeightFields>, 4>, Index,
                               Index, Index, Index, float>;

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

Weight weight_of(const WeightFields& fields) {
  const auto [codes, scales, bias, columns, depth] = fields;
  return {pointer<std::uint8_t>(codes), pointer<float>(scales), pointer<float>(bias), columns, depth};
}

Norm norm_of(const NormFields& fields) { return {pointer<float>(fields.first), fields.second}; }

Projections projections_of(const std::vector<WeightFields>& list) {
  Projections projections{};
  if (list.empty() || list.size() > std::size(projections.weights)) {
    throw std::invalid_argument("a list of projections has 1 to 3 weights");
  }
  for (const WeightFields& fields : list) projections.weights[projections.count++] = weight_of(fields);
  return projections;
}

// Holds addresses only. Its owner keeps the tensors alive.
class BoundStack {
 public:
  BoundStack(const std::vector<LayerFields>& layers, const NormFields& norm, const WeightFields& head)
      : norm_(norm_of(norm)), head_(projections_of({head})) {
    for (const auto& [norms, lists, query_heads, heads, dim, window, scale] : layers) {
      layers_.push_back({norm_of(norms[0]), norm_of(norms[1]), norm_of(norms[2]), norm_of(norms[3]),
                         projections_of(lists[0]), projections_of(lists[1]), projections_of(lists[2]),
                         projections_of(lists[3]), query_heads, heads, dim, window, scale});
    }
  }

  void run(Address embeddings, Address rotations, const std::vector<Address>& addresses, Address table,
           Address picks, Address logits, Index tokens, Index pairs, Index num_pages, Index rows,
           Index table_width, Index picked, int dtype, int path, int threads) const {
    std::vector<void*> pages;
    for (std::size_t i = 0; i < 2 * layers_.size(); ++i) pages.push_back(pointer(addresses.at(i)));
    forward({layers_.data(), static_cast<Index>(layers_.size()), norm_, head_},
            {pointer(embeddings), pointer<float>(rotations), pages.data(), pointer<std::int32_t>(table),
             pointer<std::int64_t>(picks), pointer<float>(logits), tokens, pairs, num_pages, rows,
             table_width, picked, Dtype{dtype}},
            Path{path}, threads);
  }

 private:
  std::vector<Layer> layers_;
  Norm norm_;
  Projections head_;
};

void call_quantize(Address matrix, const WeightFields& weight, int dtype, int path, int threads) {
  quantize(pointer(matrix), Dtype{dtype}, weight_of(weight), Path{path}, threads);
}

void call_linear(Address x, Index rows, const WeightFields& weight, Address out, int dtype, int path,
                 int threads) {
  linear(pointer(x), rows, Dtype{dtype}, weight_of(weight), pointer(out), Path{path}, threads);
}

std::uint64_t call_checksum(Address data, Index bytes, int threads) {
  return checksum(pointer(data), bytes, threads);
}

}  // namespace

void bind_int8(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> unlocked;
  module.def("best_int8_path", [] { return static_cast<int>(best_path()); });
  module.def("quantize", call_quantize, unlocked);
  module.def("int8_linear", call_linear, unlocked);
  module.def("checksum", call_checksum, unlocked);
  py::class_<BoundStack>(module, "Stack", py::module_local())
      .def(py::init<const std::vector<LayerFields>&, const NormFields&, const WeightFields&>())
      .def("run", &BoundStack::run, unlocked);
}
