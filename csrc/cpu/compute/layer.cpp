// A whole layer in one call. Between a forward's products the weights have flushed the processor's caches, so
// each op that Python issues there takes many times as long as it would in a loop.
#include <stdexcept>

#include "cpu/compute/workers.h"

namespace specdec::compute {

void run_layer(const Layer& layer, const Tokens& op, Dtype dtype, Path path, int threads) {
  const LayerKernel steps = kernels(path, dtype).layer;
  if (!steps.normalize) throw std::invalid_argument("a whole layer takes fp16 or bf16");
  using Element = std::uint16_t;
  const Index tokens = op.tokens, width = layer.width, dim = layer.dim, inner = layer.inner;
  const Index query_width = layer.query_heads * dim, key_width = layer.heads * dim;
  const Scratch scratch(tokens * greater(greater(width, inner), query_width) / 2, 5);
  const auto part = [&](int i) { return reinterpret_cast<Element*>(scratch.part(i)); };
  const auto at = [](const void* base, Index index) { return static_cast<const Element*>(base) + index; };
  const auto each_token = [&](const auto& body) {
    for_each_task(tokens, tokens < 4 ? 1 : threads, [&](Index token, int) { body(token); });
  };
  const auto project = [&](const Element* x, Index depth, Projection by, Element* out, Index columns) {
    linear({x, by.weight, by.bias, out, tokens, columns, depth, depth, 1}, dtype, path, threads);
  };
  Element *const normed = part(0), *const query = part(1), *const key = part(2), *const value = part(3);
  Element *const attended = part(4), *const out = static_cast<Element*>(op.out);

  each_token([&](Index i) { steps.normalize(at(op.x, i * width), width, layer.input_norm, normed + i * width); });
  project(normed, width, layer.query, query, query_width);
  project(normed, width, layer.key, key, key_width);
  project(normed, width, layer.value, value, key_width);
  each_token([&](Index i) {
    const auto turn = [&](Element* heads, Index size, const Norm& norm) {
      for (Element* head = heads + i * size; head < heads + (i + 1) * size; head += dim) {
        if (norm.weight) steps.normalize(head, dim, norm, head);
        steps.rotate(head, dim, at(op.cosines, i * dim), at(op.sines, i * dim));
      }
    };
    turn(query, query_width, layer.query_norm);
    turn(key, key_width, layer.key_norm);
  });
  attend({{query, query_width, dim}, {key, key_width, dim}, {value, key_width, dim}, op.key_pages, op.value_pages,
          attended, op.table, nullptr, op.rows, op.table_width, tokens, op.pages, layer.query_heads, layer.heads,
          dim, dim, op.window, layer.scale, 0},
         dtype, path, threads);
  Element *const residual = part(1), *const gates = part(2), *const ups = part(3);
  project(attended, query_width, layer.output, residual, width);

  each_token([&](Index i) {
    steps.add(residual + i * width, width, at(op.x, i * width));
    steps.normalize(residual + i * width, width, layer.mlp_norm, normed + i * width);
  });
  project(normed, width, layer.gate, gates, inner);
  project(normed, width, layer.up, ups, inner);
  each_token([&](Index i) { steps.gate(gates + i * inner, inner, ups + i * inner, layer.activations); });
  project(gates, inner, layer.down, out, width);
  steps.add(out, tokens * width, residual);
}

}  // namespace specdec::compute
