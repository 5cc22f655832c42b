add_folder(machine USES vmm network)
