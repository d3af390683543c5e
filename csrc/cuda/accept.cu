// Two launches: the best token of each part of each position's vocabulary, then each row's first rejection. A single
// block per row could stop at that rejection, but would leave most of the device idle until then.
#include <cstring>
#include <type_traits>

#include "cuda/launch.cuh"
#include "cuda/scan.cuh"

namespace specdec::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLoads = 4;  // in flight per thread
constexpr int kPositions = 32;

struct alignas(16) Candidate {
  int64_t key, token;
};

template <typename T>
__device__ __forceinline__ T better(T x, T y) {
  return y.key > x.key || (y.key == x.key && y.token < x.token) ? y : x;
}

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
__device__ __forceinline__ Best<Bits> argmax(const Bits* logits, int count, const AcceptArguments& a) {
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
  if (a.token_stride != 1 || head > count) head = count;
  const int packs = (count - head) / kPack;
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
  offer_singly(head + packs * kPack, count);
  const auto combine = [](Best<Bits> x, Best<Bits> y) { return better(x, y); };
  return block_scan<kThreads>(best, Best<Bits>::none(), combine).total;
}

template <typename Bits>
__global__ void __launch_bounds__(kThreads) candidates_kernel(const AcceptArguments a, const int64_t rows) {
  constexpr int kPack = sizeof(uint4) / sizeof(Bits);
  const int span = ceil_div(a.vocabulary, a.parts * kPack) * kPack, part = blockIdx.y;
  const int begin = part * span < a.vocabulary ? part * span : a.vocabulary;
  const int count = span < a.vocabulary - begin ? span : a.vocabulary - begin;
  for (int64_t row = blockIdx.z; row < rows; row += gridDim.z) {
    for (int64_t position = blockIdx.x; position <= a.drafts; position += gridDim.x) {
      const int64_t first = row * a.logits.row_stride + position * a.logits.column_stride + begin * a.token_stride;
      const Best<Bits> best = argmax(global<const Bits>(a.logits.address) + first, count, a);
      Candidate* candidates = global<Candidate>(a.candidates) + (row * (a.drafts + 1) + position) * a.parts;
      if (threadIdx.x == 0) candidates[part] = {best.key, begin + best.token};
    }
  }
}

// A block per row and a thread per position.
__global__ void __launch_bounds__(kPositions) accept_kernel(const AcceptArguments a, const int64_t rows) {
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    const int64_t* draft = global<const int64_t>(a.draft.address) + row * a.draft.row_stride;
    int64_t position = threadIdx.x, token = 0;
    for (; position <= a.drafts; position += kPositions) {
      const Candidate* candidates = global<Candidate>(a.candidates) + (row * (a.drafts + 1) + position) * a.parts;
      Candidate best = candidates[0];
#pragma unroll 8
      for (int part = 1; part < a.parts; ++part) best = better(best, candidates[part]);
      token = best.token;
      if (position == a.drafts || draft[position * a.draft.column_stride] != token) break;
    }
    const auto earlier = [](int64_t x, int64_t y) { return x < y ? x : y; };
    if (position == block_scan<kPositions>(position, a.drafts, earlier).total) {
      global<int64_t>(a.lengths)[row] = position;
      global<int64_t>(a.next_tokens)[row] = token;
    }
  }
}

}  // namespace

void accept(Stream stream, int64_t rows, const AcceptArguments& arguments) {
  const auto search = [&](auto kernel) {
    launch("accept", kernel, {arguments.drafts + 1, arguments.parts, rows}, kThreads, stream, arguments, rows);
  };
  switch (arguments.logit_size) {
    case 2: search(candidates_kernel<uint16_t>); break;
    case 4: search(candidates_kernel<uint32_t>); break;
    case 8: search(candidates_kernel<uint64_t>); break;
    default: throw std::invalid_argument("logits must be 2, 4 or 8 bytes wide");
  }
  launch("accept", accept_kernel, {rows}, kPositions, stream, arguments, rows);
}

}  // namespace specdec::cuda
