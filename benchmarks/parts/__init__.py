"""What the scripts in the folder above import or start: the harness, and a folder for each script."""
