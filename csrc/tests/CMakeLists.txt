# The reference is not under test, and with sanitizers it would take most of the time.
add_library(stateless_reference STATIC reference.cpp)
target_compile_options(stateless_reference PRIVATE -O2 -ffp-contract=off -fno-sanitize=all)

add_executable(host_test harness.cpp ranks.cpp)
set_target_properties(host_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(host_test PRIVATE -Og -ffp-contract=off)
target_link_libraries(host_test PRIVATE
  stateless_host stateless_board stateless_kernels stateless_reference Threads::Threads)

set(areas collectives transfers failures reductions api groups batches init processes split board)
if(NOT STATELESS_PG_SANITIZE STREQUAL thread)  # the kernels' tests have one thread
  list(INSERT areas 1 kernels)
endif()
if(STATELESS_PG_SANITIZE)
  list(APPEND areas sanitizers)
endif()
foreach(area ${areas})
  target_sources(host_test PRIVATE ${area}_test.cpp)
  add_test(NAME ${area} COMMAND host_test ${area}_test.cpp)
endforeach()
if(STATELESS_PG_SANITIZE)  # nobody reads its reports, and naming their frames is slow
  set_tests_properties(sanitizers PROPERTIES
    ENVIRONMENT "TSAN_OPTIONS=symbolize=0;ASAN_OPTIONS=symbolize=0;UBSAN_OPTIONS=symbolize=0")
endif()
