find_package(CLI11 REQUIRED)

add_library(sandpool_load STATIC answers.cpp plot.cpp runner.cpp scenarios.cpp schedule.cpp summary.cpp
                                 chaos/faults.cpp chaos/jobs.cpp chaos/levels.cpp chaos/run.cpp chaos/schedule.cpp
                                 chaos/subject.cpp chaos/verdict.cpp)
target_link_libraries(sandpool_load PUBLIC sandpool_core PRIVATE sandpool_client Threads::Threads)

add_executable(sandpool-load main.cpp report.cpp)
target_link_libraries(sandpool-load PRIVATE sandpool_load sandpool_output sandpool_settings CLI11::CLI11)
add_dependencies(sandpool-load sandpoold)
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)  # it only parses, and CLI11 is slow to optimise
