#include <stdexcept>

#include "cpu/quantized/kernels.h"

namespace specdec::quantized {

Path best_path() {
  const compute::Path best = compute::best_path();
  if (best >= compute::Path::Avx512) return compute::has_vnni() ? Path::Avx512Vnni : Path::Avx512;
  return best == compute::Path::Avx2 ? Path::Avx2 : Path::Portable;
}

Kernels kernels(Path path) {
  if (path > best_path()) throw std::invalid_argument("this processor lacks the instructions of that path");
#ifdef SPECDEC_X86_PATHS
  if (path == Path::Avx512Vnni) return avx512_vnni_kernels();
  if (path == Path::Avx512) return avx512_kernels();
  if (path == Path::Avx2) return avx2_kernels();
#endif
  return portable_kernels();
}

}  // namespace specdec::quantized
