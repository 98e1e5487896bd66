cmake_minimum_required(VERSION 3.21)
project(zch LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Threads REQUIRED)

file(GLOB core_sources CONFIGURE_DEPENDS csrc/host/*.cpp)
add_library(zch_core STATIC ${core_sources})
set_target_properties(zch_core PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_include_directories(zch_core PUBLIC csrc)
target_link_libraries(zch_core PUBLIC Threads::Threads)
# The same bits on every CPU: no fused multiply-add and no reordering, whatever CXXFLAGS says.
# Without errno, a square root is one exact instruction and vectorizes.
target_compile_options(zch_core PUBLIC -fno-fast-math -ffp-contract=off -fno-math-errno)
target_compile_options(zch_core PRIVATE -Wall -Wextra)

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS csrc/python/*.cpp)
  # In a domain of its own, our translation of exceptions reaches no other nanobind module.
  nanobind_add_module(_native NB_STATIC NB_DOMAIN zch ${binding_sources})
  target_link_libraries(_native PRIVATE zch_core)
  install(TARGETS _native LIBRARY DESTINATION zch)
  # NVRTC compiles the GPU kernels from these, on the machine that runs them.
  install(DIRECTORY csrc/common csrc/cuda DESTINATION zch/csrc)
endif()

option(ZCH_NATIVE_TESTS "Build the C++ test program" OFF)
if(ZCH_NATIVE_TESTS)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/native/*.cpp)
  add_executable(native_tests ${test_sources})
  target_link_libraries(native_tests PRIVATE zch_core ${CMAKE_DL_LIBS})
  target_compile_options(native_tests PRIVATE -Wall -Wextra)
endif()
