find_package(benchmark REQUIRED)
add_executable(kernels kernels.cpp timing.cpp peak.cpp)
target_link_libraries(kernels PRIVATE fastnn benchmark::benchmark)
set_source_files_properties(peak.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
