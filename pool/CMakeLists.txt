add_folder(pool USES templates)
