find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_library(sandpool_client STATIC client.cpp)
target_link_libraries(sandpool_client PUBLIC sandpool_protocol sandpool_system)

add_executable(sandpool cli/commands.cpp cli/copy.cpp cli/doctor.cpp cli/main.cpp cli/prometheus.cpp cli/stats.cpp cli/output.cpp)
target_link_libraries(sandpool PRIVATE sandpool_client sandpool_settings CLI11::CLI11 nlohmann_json::nlohmann_json)
