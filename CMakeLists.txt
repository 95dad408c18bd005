cmake_minimum_required(VERSION 3.20)
project(fastnn LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(all_isas baseline avx2 avx512)
  set(baseline_arch xsimd::sse2)
  set(baseline_registers 16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(all_isas baseline)
  set(baseline_arch xsimd::neon64)
  set(baseline_registers 32)
  set(baseline_flags -Wno-psabi)  # notes on how compilers before GCC 10 passed small structs
else()
  message(FATAL_ERROR "fastnn builds for x86-64 and AArch64, not ${CMAKE_SYSTEM_PROCESSOR}.")
endif()
set(avx2_arch "xsimd::fma3<xsimd::avx2>")
set(avx2_registers 16)
set(avx2_flags -mavx2 -mfma)
set(avx512_arch xsimd::avx512bw)
set(avx512_registers 32)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512cd -mavx512dq -mavx512bw -mavx512vl)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 reports the deliberately undefined registers in its own AVX-512 header.
  list(APPEND avx512_flags -Wno-uninitialized -Wno-maybe-uninitialized)
endif()

set(FASTNN_ISAS "${all_isas}" CACHE STRING "The instruction sets to build kernels for")
option(FASTNN_PYTHON "Build the Python extension" ON)
option(FASTNN_BENCHMARKS "Build the kernel benchmarks, which need Google Benchmark" OFF)
option(FASTNN_CHECKS "Build the tests that compare kernels with reference loops" OFF)
option(FASTNN_SANITIZE "Build with AddressSanitizer and UBSan, and poison the memory outside each kernel's operands" OFF)
option(FASTNN_WERROR "Treat warnings as errors" OFF)
option(FASTNN_EMULATE_WIDE "Emulate AVX-512's vector width in the baseline, to test it on any CPU" OFF)
if(FASTNN_EMULATE_WIDE)
  set(baseline_arch "xsimd::emulated<512>")
  set(baseline_registers 32)
  set(baseline_flags -DXSIMD_WITH_EMULATED=1)
endif()

find_package(OpenMP COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND)
  message(FATAL_ERROR "fastnn needs OpenMP. Use GCC, which includes it, or install Clang's: "
                      "'apt install libomp-dev' on Debian and Ubuntu, 'brew install libomp' on macOS.")
endif()

# Prefer an installed xsimd. It has no wheel, but the pythran wheel, from one of its maintainers, ships
# the headers.
find_package(xsimd 14.1 CONFIG QUIET)
if(xsimd_FOUND)
  get_target_property(xsimd_include_directory xsimd INTERFACE_INCLUDE_DIRECTORIES)
else()
  find_package(Python 3.14 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(*u.find_spec('pythran').submodule_search_locations)"
    OUTPUT_VARIABLE pythran_directory OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  # No default paths: they could hold the older xsimd that find_package rejected.
  find_path(xsimd_include_directory xsimd/xsimd.hpp PATHS "${pythran_directory}"
            NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
  if(NOT xsimd_include_directory)
    message(FATAL_ERROR "fastnn needs xsimd 14.1 or later. Install it, or run 'pip install pythran'.")
  endif()
endif()

add_library(fastnn_options INTERFACE)
target_include_directories(fastnn_options INTERFACE cpp)
target_link_libraries(fastnn_options INTERFACE OpenMP::OpenMP_CXX)
# Every FMA is written out, so that results do not depend on what the compiler chose to contract.
target_compile_options(fastnn_options INTERFACE
  -ffp-contract=off -Wall -Wextra $<$<BOOL:${FASTNN_WERROR}>:-Werror>)
if(FASTNN_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_options(fastnn_options INTERFACE ${sanitizers} -O1 -g1)
  target_link_options(fastnn_options INTERFACE ${sanitizers})
  target_compile_definitions(fastnn_options INTERFACE FASTNN_SANITIZE _GLIBCXX_ASSERTIONS)
endif()

file(GLOB common_sources CONFIGURE_DEPENDS cpp/base/*.cpp cpp/core/*.cpp cpp/runtime/*.cpp)
file(GLOB_RECURSE isa_sources CONFIGURE_DEPENDS cpp/gemm/*.cpp cpp/kernels/*.cpp)

add_library(fastnn_common OBJECT ${common_sources})
target_link_libraries(fastnn_common PRIVATE fastnn_options)

# Inline functions and standard templates are compiled into many objects, and the linker keeps the
# first copy. Linking narrower instruction sets first means that no caller gets a wider one.
add_library(fastnn INTERFACE)
target_link_libraries(fastnn INTERFACE fastnn_options $<TARGET_OBJECTS:fastnn_common> fastnn_common)
foreach(isa IN LISTS all_isas)
  if(NOT isa IN_LIST FASTNN_ISAS)
    continue()
  endif()
  add_library(fastnn_${isa} OBJECT ${isa_sources})
  target_link_libraries(fastnn_${isa} PRIVATE fastnn_options)
  target_include_directories(fastnn_${isa} SYSTEM PRIVATE "${xsimd_include_directory}")
  target_compile_options(fastnn_${isa} PRIVATE ${${isa}_flags})
  target_compile_definitions(fastnn_${isa} PRIVATE FASTNN_ISA=${isa} FASTNN_ISA_NAME="${isa}"
    "FASTNN_ARCH=${${isa}_arch}" FASTNN_REGISTERS=${${isa}_registers})
  target_compile_definitions(fastnn_common PRIVATE FASTNN_HAS_${isa})
  target_link_libraries(fastnn INTERFACE $<TARGET_OBJECTS:fastnn_${isa}> fastnn_${isa})
endforeach()

if(FASTNN_PYTHON)
  find_package(Python 3.14 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS cpp/bindings/*.cpp)
  pybind11_add_module(_native NO_EXTRAS ${binding_sources})
  target_link_libraries(_native PRIVATE fastnn)
  install(TARGETS _native LIBRARY DESTINATION fastnn)
endif()

if(FASTNN_BENCHMARKS)
  add_subdirectory(bench/cpp)
endif()

if(FASTNN_CHECKS)
  add_subdirectory(tests/cpp)
endif()
