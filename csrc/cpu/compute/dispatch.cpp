#include <stdexcept>

#include "cpu/compute/kernels.h"

#ifdef SPECDEC_X86_PATHS
#include <cpuid.h>
#endif

namespace specdec::compute {
namespace {

struct Features {
  Path path = Path::Portable;
  bool amd = false, amx_bf16 = false, amx_fp16 = false, vnni = false;
};

#ifdef SPECDEC_X86_PATHS
struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  Leaf(unsigned leaf, unsigned subleaf) { __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx); }
};

bool all(unsigned value, unsigned bits) { return (value & bits) == bits; }

Features detect() {
  const Leaf basic(1, 0), extended(7, 0), newer(7, 1);
  const bool amd = Leaf(0, 0).ebx == signature_AMD_ebx;
  if (!all(basic.ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) || !all(extended.ebx, bit_AVX2)) return {};
  unsigned saved, high;  // the registers that the operating system preserves
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  if (!all(saved, 0x06)) return {};
  if (!all(saved, 0xe0) || !all(extended.ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL)) {
    return {Path::Avx2, amd};
  }
  const bool tiles = all(saved, 3u << 17);
  return {all(newer.eax, 1u << 5) ? Path::Avx512Bf16 : Path::Avx512, amd,
          tiles && all(extended.edx, 1u << 22), tiles && all(newer.eax, 1u << 21),
          all(extended.ecx, bit_AVX512VNNI)};
}
#else
Features detect() { return {}; }
#endif

const Features& features() {
  static const Features detected = detect();
  return detected;
}

}  // namespace

Path best_path() { return features().path; }

bool has_amx(Dtype dtype) {
  return dtype == Dtype::BFloat16 ? features().amx_bf16 : dtype == Dtype::Float16 && features().amx_fp16;
}

bool has_vnni() { return features().vnni; }

bool is_amd() { return features().amd; }

Kernels kernels(Path path, Dtype dtype) {
  if (path > best_path()) throw std::invalid_argument("this processor lacks the instructions of that path");
#ifdef SPECDEC_X86_PATHS
  if (path == Path::Avx512Bf16 && dtype == Dtype::BFloat16) return avx512_bf16_kernels();
  if (path >= Path::Avx512) return avx512_kernels(dtype);
  if (path == Path::Avx2) return avx2_kernels(dtype);
#endif
  return portable_kernels(dtype);
}

}  // namespace specdec::compute
