#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "cpu/compute/state.h"

namespace py = pybind11;
using namespace specdec::compute;

namespace {

using Address = std::uintptr_t;
using Sizes = std::array<Index, 4>;

template <class T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

ScanShape shape_of(Sizes sizes) { return {sizes[0], sizes[1], sizes[2], sizes[3]}; }

void call_convolve(Address x, Address weight, Address bias, Address state, Address journal, Address out,
                   Address table, Index rows, Index tokens, Index slots, Index depth, Index channels,
                   Index width, int dtype, int path, int threads) {
  const StateBatch batch{pointer<StateRow>(table), rows, tokens, slots, depth};
  convolve({pointer(x), pointer(weight), pointer(bias), pointer(state), pointer(journal), pointer(out), batch,
            channels, width},
           Dtype{dtype}, Path{path}, threads);
}

void call_scan(Address query, Address key, Address value, Address decay, Address beta, Address state,
               Address journal, Address out, Address table, Index rows, Index tokens, Index slots, Index depth,
               Sizes sizes, int path, int threads) {
  const StateBatch batch{pointer<StateRow>(table), rows, tokens, slots, depth};
  const auto floats = pointer<float>;
  scan({floats(query), floats(key), floats(value), floats(decay), floats(beta), floats(state), floats(journal),
        floats(out), batch, shape_of(sizes)},
       Path{path}, threads);
}

void call_shift(Address states, Address journals, Address table, Index rows, Index layers, Index slots,
                Index depth, Index length, Index bytes) {
  shift_states({pointer(states), pointer(journals), pointer<Kept>(table), rows, layers, slots, depth}, length,
               bytes);
}

void call_replay(Address states, Address journals, Address table, Index rows, Index layers, Index slots,
                 Index depth, Sizes sizes, int path, int threads) {
  replay_states({pointer(states), pointer(journals), pointer<Kept>(table), rows, layers, slots, depth},
                shape_of(sizes), Path{path}, threads);
}

}  // namespace

void bind_state(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> unlocked;
  module.def("convolve", call_convolve, unlocked);
  module.def("scan", call_scan, unlocked);
  module.def("shift_states", call_shift, unlocked);
  module.def("replay_states", call_replay, unlocked);
}
