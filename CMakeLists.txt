cmake_minimum_required(VERSION 3.18)
project(stateless_host LANGUAGES CXX)

option(STATELESS_PG_WERROR "Treat compiler warnings as errors" OFF)
option(STATELESS_PG_TESTS "Build the C++ tests" OFF)
set(STATELESS_PG_SANITIZE "" CACHE STRING "What to give -fsanitize: thread, or address,undefined")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

include_directories(csrc)
add_compile_options(-Wall -Wextra $<$<BOOL:${STATELESS_PG_WERROR}>:-Werror>)
if(STATELESS_PG_SANITIZE)
  add_compile_options(-fsanitize=${STATELESS_PG_SANITIZE} -fno-sanitize-recover=all -Og -g1)
  add_link_options(-fsanitize=${STATELESS_PG_SANITIZE})
endif()

add_library(stateless_kernels STATIC
  csrc/kernels/baseline.cpp
  csrc/kernels/convert.cpp
  csrc/kernels/reduce.cpp
  csrc/kernels/scalar.cpp
  csrc/kernels/stream.cpp)
# A fused multiply-add rounds once, so it would give other bits than the levels that lack it.
target_compile_options(stateless_kernels PRIVATE -ffp-contract=off -fno-fast-math)
# Each level is the same source under other flags, and is slow to optimise once instrumented.
set_target_properties(stateless_kernels PROPERTIES UNITY_BUILD OFF)
if(STATELESS_PG_SANITIZE)
  target_compile_options(stateless_kernels PRIVATE -O0)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_sources(stateless_kernels PRIVATE csrc/kernels/avx2.cpp csrc/kernels/avx512.cpp)
  set_source_files_properties(csrc/kernels/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(csrc/kernels/avx512.cpp PROPERTIES
    COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl")
elseif(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  message(FATAL_ERROR "The host library needs x86-64 or aarch64, not ${CMAKE_SYSTEM_PROCESSOR}")
endif()

add_library(stateless_host SHARED
  csrc/api/calls.cpp
  csrc/api/errors.cpp
  csrc/api/group.cpp
  csrc/api/lifecycle.cpp
  csrc/api/memory.cpp
  csrc/api/reductions.cpp
  csrc/api/teams.cpp
  csrc/api/unsupported.cpp
  csrc/collectives/all_gather.cpp
  csrc/collectives/all_reduce.cpp
  csrc/collectives/all_to_all.cpp
  csrc/collectives/broadcast.cpp
  csrc/collectives/collective.cpp
  csrc/collectives/multiplier.cpp
  csrc/collectives/reduce_scatter.cpp
  csrc/communicator/agenda.cpp
  csrc/communicator/batches.cpp
  csrc/communicator/bootstrap.cpp
  csrc/communicator/communicator.cpp
  csrc/communicator/progress.cpp
  csrc/communicator/split.cpp
  csrc/communicator/unique_id.cpp
  csrc/os/cpus.cpp
  csrc/os/descriptor.cpp
  csrc/os/shared_file.cpp
  csrc/os/socket.cpp
  csrc/os/wait.cpp
  csrc/shm/call.cpp
  csrc/shm/fault.cpp
  csrc/shm/lockstep.cpp
  csrc/shm/segment.cpp
  csrc/transfers/exchange.cpp
  csrc/transfers/transfer.cpp)
# Their private names are those of other collectives too.
set_source_files_properties(csrc/collectives/all_reduce.cpp csrc/collectives/broadcast.cpp
  csrc/collectives/reduce_scatter.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(stateless_host PRIVATE stateless_kernels Threads::Threads)
# -Bsymbolic and the export list let this library share a process with the real libnccl.
set(exports ${PROJECT_SOURCE_DIR}/csrc/api/exports.map)
target_link_options(stateless_host PRIVATE LINKER:-Bsymbolic LINKER:--version-script=${exports})
set_target_properties(stateless_host PROPERTIES LINK_DEPENDS ${exports})
# NCCL gives each function a second name, by which a profiler that wraps it calls the real one.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS csrc/api/abi.h)
file(READ csrc/api/abi.h abi)
string(REGEX MATCHALL "nccl[A-Za-z0-9]+\\(" functions "${abi}")
list(TRANSFORM functions REPLACE "(.+)\\(" "LINKER:--defsym=p\\1=\\1")
target_link_options(stateless_host PRIVATE ${functions})
install(TARGETS stateless_host LIBRARY DESTINATION stateless_pg/_nccl)

add_library(stateless_board STATIC
  csrc/board/board.cpp
  csrc/os/cpus.cpp
  csrc/os/descriptor.cpp
  csrc/os/shared_file.cpp
  csrc/os/wait.cpp)

# Without Python's headers the package still works: tensors by ctypes, and objects by the server.
find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
function(add_extension name folder)
  add_library(_${name} MODULE csrc/python/${name}.cpp)
  target_include_directories(_${name} SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
  target_compile_definitions(_${name} PRIVATE Py_LIMITED_API=0x030A0000 PY_SSIZE_T_CLEAN)
  target_link_libraries(_${name} PRIVATE Threads::Threads)
  set_target_properties(_${name} PROPERTIES PREFIX "" SUFFIX ".abi3.so")
  install(TARGETS _${name} LIBRARY DESTINATION stateless_pg/${folder})
endfunction()
if(Python_Development.Module_FOUND AND NOT Python_SOABI MATCHES "[0-9]t-")
  add_extension(trampoline _comm)
  add_extension(plain _codec)
  add_extension(board _group/client)
  target_link_libraries(_board PRIVATE stateless_board)
endif()

if(STATELESS_PG_TESTS)
  enable_testing()
  add_subdirectory(csrc/tests)
endif()
