add_folder(sandboxes USES pool workspaces)
