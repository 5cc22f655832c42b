add_folder(workspaces USES templates)
