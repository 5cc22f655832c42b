add_folder(templates USES machine images SUBFOLDERS builds)
