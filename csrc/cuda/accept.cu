// A block per row takes the argmax of one position after another, and stops at the first that rejects its draft.
#include <cstring>
#include <type_traits>

#include "cuda/launch.cuh"
#include "cuda/scan.cuh"

namespace specdec::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kLoads = 4;  // in flight per thread

// Floats are compared as integers, so one kernel serves every format of a size and no denormal is flushed.
template <typename Bits>
struct Best {
  using Key = std::conditional_t<sizeof(Bits) == 8, int64_t, int32_t>;
  static constexpr Key kLargest = static_cast<Bits>(~Bits{0}) >> 1;

  Key key;
  int token;

  static __device__ __forceinline__ Best none() { return {-kLargest, 0}; }

  // A thread must offer its tokens in rising order. As in torch.argmax, NaN is the largest and -0 equals +0.
  __device__ __forceinline__ void offer(Bits bits, int index, Key infinity) {
    const Key magnitude = static_cast<Key>(bits & kLargest);
    const Key offered = magnitude > infinity ? kLargest : bits >> (8 * sizeof(Bits) - 1) ? -magnitude : magnitude;
    if (offered > key) *this = {offered, index};
  }
};

template <typename Bits>
__device__ __forceinline__ int argmax(const Bits* logits, const AcceptArguments& a) {
  constexpr int kPack = sizeof(uint4) / sizeof(Bits);
  const auto infinity = static_cast<typename Best<Bits>::Key>(a.infinity);
  const int thread = threadIdx.x;
  Best<Bits> best = Best<Bits>::none();
  const auto offer_singly = [&](int begin, int end) {
    for (int token = begin + thread; token < end; token += kThreads) {
      best.offer(logits[token * a.token_stride], token, infinity);
    }
  };

  // An odd vocabulary leaves most positions unaligned, so the packs begin at the first 16-byte boundary.
  int head = static_cast<int>((0 - reinterpret_cast<Address>(logits)) % sizeof(uint4) / sizeof(Bits));
  if (a.token_stride != 1 || head > a.vocabulary) head = a.vocabulary;
  const int packs = (a.vocabulary - head) / kPack;
  const uint4* body = reinterpret_cast<const uint4*>(logits + head);

  offer_singly(0, head);
  for (int first = thread; first < packs; first += kLoads * kThreads) {
    uint4 loaded[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + i * kThreads < packs) loaded[i] = body[first + i * kThreads];
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + i * kThreads >= packs) continue;
      Bits pack[kPack];
      memcpy(pack, &loaded[i], sizeof pack);
#pragma unroll
      for (int j = 0; j < kPack; ++j) best.offer(pack[j], head + (first + i * kThreads) * kPack + j, infinity);
    }
  }
  offer_singly(head + packs * kPack, a.vocabulary);

  const auto better = [](Best<Bits> x, Best<Bits> y) {
    return y.key > x.key || (y.key == x.key && y.token < x.token) ? y : x;
  };
  return block_scan<kThreads>(best, Best<Bits>::none(), better).total.token;
}

template <typename Bits>
__global__ void __launch_bounds__(kThreads) accept_kernel(const AcceptArguments a, const int64_t rows) {
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    const Bits* logits = global<const Bits>(a.logits.address) + row * a.logits.row_stride;
    const int64_t* draft = global<const int64_t>(a.draft.address) + row * a.draft.row_stride;
    for (int64_t length = 0;; ++length) {
      const int token = argmax(logits + length * a.logits.column_stride, a);  // the same in every thread
      if (length < a.drafts && draft[length * a.draft.column_stride] == token) continue;
      if (threadIdx.x == 0) {
        global<int64_t>(a.lengths)[row] = length;
        global<int64_t>(a.next_tokens)[row] = token;
      }
      break;
    }
  }
}

}  // namespace

void accept(Stream stream, int64_t rows, const AcceptArguments& arguments) {
  const auto run = [&](auto kernel) { launch("accept", kernel, {rows, 1, kThreads}, stream, arguments, rows); };
  switch (arguments.logit_size) {
    case 2: return run(accept_kernel<uint16_t>);
    case 4: return run(accept_kernel<uint32_t>);
    case 8: return run(accept_kernel<uint64_t>);
    default: throw std::invalid_argument("logits must be 2, 4 or 8 bytes wide");
  }
}

}  // namespace specdec::cuda
