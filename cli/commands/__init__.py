"""One module or folder for each command, with its flags and its report."""
