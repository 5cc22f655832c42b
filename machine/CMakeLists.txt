add_folder(machine USES vmm network)
target_link_libraries(sandpool_machine PUBLIC sandpool_sandboxes)
