#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cuda/ops.h"

namespace {

using namespace specdec::cuda;
using MatrixTuple = std::tuple<Address, int64_t, int64_t>;
using TensorsTuple = std::tuple<int, decltype(Tensors::addresses), decltype(Tensors::geometries)>;

template <typename Struct, typename Tuple>
Struct as(Tuple tuple) {
  return std::apply([](auto&... fields) { return Struct{std::move(fields)...}; }, tuple);
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  // A launch blocks while the device's queue is full, and must not hold up other Python threads meanwhile.
  const pybind11::call_guard<pybind11::gil_scoped_release> unlocked;

  module.def(
      "plan_slots",
      [](Stream stream, int64_t rows, MatrixTuple keep, MatrixTuple ids, int keep_size, int slots, int width,
         int start, int64_t pad_token_id, Address plan, Address mask, Address positions, Address packed_ids) {
        plan_slots(stream, rows,
                   {as<Matrix>(keep), as<Matrix>(ids), keep_size, slots, width, start, pad_token_id, plan, mask,
                    positions, packed_ids});
      },
      unlocked);
  module.def(
      "move_slots",
      [](Stream stream, TensorsTuple tensors, Address plan, int64_t rows, int width, int start) {
        move_slots(stream, as<Tensors>(std::move(tensors)), plan, rows, width, start);
      },
      unlocked);
  module.def(
      "move_rows",
      [](Stream stream, TensorsTuple tensors, int64_t slots, const Steps& steps) {
        move_rows(stream, as<Tensors>(std::move(tensors)), slots, steps);
      },
      unlocked);
  module.def(
      "accept",
      [](Stream stream, int64_t rows, MatrixTuple logits, int64_t token_stride, int logit_size, uint64_t infinity,
         MatrixTuple draft, int64_t drafts, int vocabulary, int parts, Address candidates, Address lengths,
         Address next_tokens) {
        specdec::cuda::accept(stream, rows,
                              {as<Matrix>(logits), token_stride, logit_size, infinity, as<Matrix>(draft), drafts,
                               vocabulary, parts, candidates, lengths, next_tokens});
      },
      unlocked);
}
