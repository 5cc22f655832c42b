add_folder(channel USES protocol io)
