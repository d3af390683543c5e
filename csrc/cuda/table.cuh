// Cache tensors as a kernel parameter. A table in device memory would need a copy, which a captured graph would
// replay from host memory that is long gone.
#pragma once

#include <cstring>

#include "cuda/launch.cuh"

namespace specdec::cuda {

// specdec_kernels.strided.Geometry: strides are in bytes, and a slot is `columns` accesses.
struct Geometry {
  int64_t heads, columns, row_stride, head_stride, slot_stride, column_stride;
};

struct Table {
  static constexpr int kTensors = 256, kGeometries = 14;

  Address addresses[kTensors];
  Geometry geometries[kGeometries];
  uint8_t geometry_of[kTensors];
  int size;

  __host__ __device__ const Geometry& geometry(int tensor) const { return geometries[geometry_of[tensor]]; }
};

// Calls `run` with tables that hold each tensor once: one table, unless the tensors overflow it.
template <typename Run>
void for_each_table(const Tensors& tensors, Run run) {
  for (size_t next = 0; next < tensors.addresses.size();) {
    Table table = {};
    for (int distinct = 0; next < tensors.addresses.size() && table.size < Table::kTensors; ++next) {
      const auto& g = tensors.geometries.at(next);
      const Geometry geometry = {g[0], g[1], g[2], g[3], g[4], g[5]};
      int index = 0;
      while (index < distinct && std::memcmp(&table.geometries[index], &geometry, sizeof geometry)) ++index;
      if (index == Table::kGeometries) break;
      if (index == distinct) table.geometries[distinct++] = geometry;
      table.addresses[table.size] = tensors.addresses[next];
      table.geometry_of[table.size++] = static_cast<uint8_t>(index);
    }
    run(table);
  }
}

}  // namespace specdec::cuda
