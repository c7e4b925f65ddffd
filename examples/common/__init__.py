"""Code that several examples share. Each of them has a symbolic link to this directory."""
