file(GLOB sources CONFIGURE_DEPENDS *.cpp ../bindings/cpu*.cpp)
pybind11_add_module(_cpu NO_EXTRAS ${sources})
if(NOT MSVC)
  # Without contraction, the source alone fixes each rounding.
  target_compile_options(_cpu PRIVATE -Wall -Wextra -ffp-contract=off)
endif()

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND AND NOT APPLE)  # on macOS a second OpenMP runtime beside torch's aborts the process
  target_link_libraries(_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()
