# The modules take raw pointers and do not link libtorch, so they build without torch and survive its upgrades.
cmake_minimum_required(VERSION 3.24)
project(specdec_kernels LANGUAGES NONE)

set(BATCHSPEC_CUDA AUTO CACHE STRING "Build the CUDA module: ON, OFF, or AUTO to build it when nvcc works")

include(CheckLanguage)
check_language(CXX)
find_package(Python COMPONENTS Interpreter Development.Module)
if(NOT CMAKE_CXX_COMPILER OR NOT Python_Development.Module_FOUND)
  if(BATCHSPEC_CUDA STREQUAL "ON")
    message(FATAL_ERROR "BATCHSPEC_CUDA=1 needs a C++ compiler and Python's headers")
  endif()
  message(WARNING "No C++ compiler or no Python headers: installing without the native kernels")
  return()
endif()

enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(pybind11 CONFIG REQUIRED)
include_directories(csrc)

add_subdirectory(csrc/cpu)
if(NOT BATCHSPEC_CUDA STREQUAL "OFF")
  add_subdirectory(csrc/cuda)
endif()
