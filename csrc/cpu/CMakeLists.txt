file(GLOB sources CONFIGURE_DEPENDS *.cpp ../bindings/cpu*.cpp)
pybind11_add_module(_cpu NO_EXTRAS ${sources}
  compute/attention.cpp compute/dispatch.cpp compute/layer.cpp compute/linear.cpp compute/path_portable.cpp
  compute/state.cpp quantized/checksum.cpp quantized/dispatch.cpp quantized/path_portable.cpp quantized/products.cpp
  quantized/stack.cpp quantized/weights.cpp)
if(NOT MSVC)
  # Without contraction, the source alone fixes each rounding.
  target_compile_options(_cpu PRIVATE -Wall -Wextra -ffp-contract=off)
endif()

# Only these files get vector instructions, and dispatch.cpp calls them only on a processor that has those.
# A compiler for another architecture, or an old one, fails the check and builds the portable path alone.
set(avx2 -mavx2 -mfma -mf16c)
set(avx512 ${avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
set(avx512_bf16 ${avx512} -mavx512bf16)
set(avx512_vnni ${avx512} -mavx512vnni)
include(CheckCXXSourceCompiles)
list(JOIN avx512_bf16 " " CMAKE_REQUIRED_FLAGS)
check_cxx_source_compiles("
  #include <cpuid.h>
  #include <immintrin.h>
  __m512 dot(__m512 a) { return _mm512_dpbf16_ps(a, (__m512bh)a, (__m512bh)a); }
  int main() {}" SPECDEC_X86_PATHS)
unset(CMAKE_REQUIRED_FLAGS)
if(SPECDEC_X86_PATHS)
  target_compile_definitions(_cpu PRIVATE SPECDEC_X86_PATHS)
  file(GLOB vector_sources CONFIGURE_DEPENDS */path_avx*.cpp)
  foreach(source ${vector_sources})
    string(REGEX REPLACE ".*/path_(.*)[.]cpp" "\\1" path ${source})
    target_sources(_cpu PRIVATE ${source})
    set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${${path}}")
  endforeach()
endif()

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND AND NOT APPLE)  # on macOS a second OpenMP runtime beside torch's aborts the process
  target_link_libraries(_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()
