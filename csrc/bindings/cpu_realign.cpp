#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "cpu/realign.h"

namespace {

namespace kernels = specdec::realign;

// The Python side's tuples: an address with byte strides, and strided.Launch.
using Strided = std::tuple<uintptr_t, int64_t, int64_t>;
using Launch = std::tuple<int64_t, std::vector<uintptr_t>, std::vector<std::array<int64_t, 6>>>;

template <typename T>
T* pointer(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

kernels::Matrix matrix(const Strided& strided) {
  const auto [address, row_stride, column_stride] = strided;
  return {pointer<char>(address), row_stride, column_stride};
}

std::vector<kernels::CacheTensor> cache(const std::vector<Launch>& launches) {
  std::vector<kernels::CacheTensor> kv;
  for (const auto& [unit, addresses, geometries] : launches) {
    for (size_t i = 0; i < addresses.size(); ++i) {
      const auto [heads, columns, row, head, slot, column] = geometries.at(i);
      kv.push_back({pointer<char>(addresses[i]), unit, heads, columns, row, head, slot, column});
    }
  }
  return kv;
}

void plan_slots(Strided keep, int64_t keep_size, int64_t rows, int64_t slots, int64_t width, int64_t start,
                Strided ids, int64_t pad, std::array<uintptr_t, 4> out, int threads) {
  const kernels::PlanOutputs outputs{pointer<int32_t>(out[0]), pointer<int64_t>(out[1]), pointer<int64_t>(out[2]),
                                     pointer<int64_t>(out[3])};
  kernels::plan_slots(matrix(keep), keep_size, rows, slots, width, start, matrix(ids), pad, outputs, threads);
}

void move_slots(const std::vector<Launch>& kv, uintptr_t plan, int64_t rows, int64_t width, int64_t start,
                int threads) {
  kernels::move_slots(cache(kv), pointer<int32_t>(plan), rows, width, start, threads);
}

void move_rows(const std::vector<Launch>& kv, int64_t slots,
               const std::vector<std::tuple<int64_t, int64_t, bool>>& tuples, int threads) {
  std::vector<kernels::RowStep> steps;
  for (const auto& [destination, source, swap] : tuples) steps.push_back({destination, source, swap});
  kernels::move_rows(cache(kv), slots, steps, threads);
}

void accept_drafts(uintptr_t logits, std::array<int64_t, 3> shape, std::array<int64_t, 3> strides, int64_t size,
                   int64_t infinity, Strided draft, uintptr_t lengths, uintptr_t next_tokens, int threads) {
  kernels::accept({pointer<char>(logits), shape, strides, size, infinity}, matrix(draft), pointer<int64_t>(lengths),
                  pointer<int64_t>(next_tokens), threads);
}

std::vector<int64_t> gumbel_argmax(uintptr_t scores, std::array<int64_t, 3> shape, std::array<int64_t, 3> strides,
                                   int64_t size, int64_t infinity, Strided keys, Strided greedy, uintptr_t tokens,
                                   int threads) {
  return kernels::gumbel_argmax({pointer<char>(scores), shape, strides, size, infinity}, matrix(keys), matrix(greedy),
                                pointer<int64_t>(tokens), threads);
}

void keep_top_k(uintptr_t scores, int64_t rows, int64_t size, uintptr_t counts, int threads) {
  kernels::keep_top_k(pointer<float>(scores), rows, size, pointer<int64_t>(counts), threads);
}

void drop_tail(uintptr_t scores, int64_t rows, int64_t size, uintptr_t shares, int bits, int threads) {
  kernels::drop_tail(pointer<float>(scores), rows, size, pointer<float>(shares), bits, threads);
}

}  // namespace

void bind_realign(pybind11::module_& module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("plan_slots", plan_slots, without_gil);
  module.def("move_slots", move_slots, without_gil);
  module.def("move_rows", move_rows, without_gil);
  module.def("accept", accept_drafts, without_gil);
  module.def("gumbel_argmax", gumbel_argmax, without_gil);
  module.def("keep_top_k", keep_top_k, without_gil);
  module.def("drop_tail", drop_tail, without_gil);
}
