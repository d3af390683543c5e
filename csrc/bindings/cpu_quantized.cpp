#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "cpu/quantized/api.h"

namespace py = pybind11;
using namespace specdec::quantized;

namespace {

using Address = std::uintptr_t;
// The fields of the structs in api.h, in their order.
using WeightFields =
    std::tuple<Address, Address, Address, Address, Address, Address, Index, Index, Index, Index, bool, bool>;
using RoundingFields = std::tuple<Address, Address, Index, Index, Index, int>;
using NormFields = std::pair<Address, float>;
using LayerFields = std::tuple<std::array<NormFields, 4>, std::array<std::vector<WeightFields>, 4>, Index,
                               Index, Index, Index, float>;

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

Weight weight_of(const WeightFields& fields) {
  const auto [codes, column_scales, scales, multipliers, bias, order, columns, depth, bits, span, offsets,
              halves] = fields;
  return {pointer<std::uint8_t>(codes),
          pointer<float>(column_scales),
          pointer(scales),
          pointer<std::int8_t>(multipliers),
          pointer<float>(bias),
          pointer<std::int32_t>(order),
          columns,
          depth,
          bits,
          span,
          offsets,
          halves};
}

Rounding rounding_of(const RoundingFields& fields) {
  const auto [values, scales, groups, size, bits, dtype] = fields;
  return {pointer(values), pointer<float>(scales), groups, size, bits, Dtype{dtype}};
}

std::vector<void*> pointers_of(const std::vector<Address>& addresses, std::size_t count) {
  std::vector<void*> pointers;
  for (std::size_t i = 0; i < count; ++i) pointers.push_back(pointer(addresses.at(i)));
  return pointers;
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

  void run(Address embeddings, Address rotations, const std::vector<Address>& pages, Address table,
           Address logits_indices, Address logits, const std::vector<Address>& hidden_states, Index tokens,
           Index pairs, Index num_pages, Index rows, Index table_width, Index logits_rows, int dtype,
           int page_dtype, int path, int threads) const {
    forward({layers_.data(), static_cast<Index>(layers_.size()), norm_, head_},
            {pointer(embeddings), pointer<float>(rotations), pointers_of(pages, 2 * layers_.size()).data(),
             pointer<std::int32_t>(table), pointer<std::int64_t>(logits_indices), pointer<float>(logits),
             pointers_of(hidden_states, layers_.size() + 1).data(), tokens, pairs, num_pages, rows,
             table_width, logits_rows, Dtype{dtype}, Dtype{page_dtype}},
            Path{path}, threads);
  }

 private:
  std::vector<Layer> layers_;
  Norm norm_;
  Projections head_;
};

void call_pack(Address codes, Index first, Index count, const WeightFields& weight, int threads) {
  pack(pointer<std::uint8_t>(codes), first, count, weight_of(weight), threads);
}

void call_dequantize(const WeightFields& weight, Address columns, Index count, Address out, int threads) {
  dequantize(weight_of(weight), pointer<std::int64_t>(columns), count, pointer<float>(out), threads);
}

void call_fit(const RoundingFields& op, int path, int threads) { fit(rounding_of(op), Path{path}, threads); }

void call_encode(const RoundingFields& op, Address codes, int path, int threads) {
  encode(rounding_of(op), pointer<std::uint8_t>(codes), Path{path}, threads);
}

void call_linear(Address x, Index rows, const WeightFields& weight, Address out, int dtype, int path,
                 int threads) {
  linear(pointer(x), rows, Dtype{dtype}, weight_of(weight), pointer(out), Path{path}, threads);
}

std::uint64_t call_checksum(Address data, Index bytes, int threads) {
  return checksum(pointer(data), bytes, threads);
}

}  // namespace

void bind_quantized(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> unlocked;
  module.def("best_quantized_path", [] { return static_cast<int>(best_path()); });
  module.def("pack_codes", call_pack, unlocked);
  module.def("dequantize", call_dequantize, unlocked);
  module.def("fit_groups", call_fit, unlocked);
  module.def("encode_groups", call_encode, unlocked);
  module.def("quantized_linear", call_linear, unlocked);
  module.def("checksum", call_checksum, unlocked);
  py::class_<BoundStack>(module, "Stack", py::module_local())
      .def(py::init<const std::vector<LayerFields>&, const NormFields&, const WeightFields&>())
      .def("run", &BoundStack::run, unlocked);
}
