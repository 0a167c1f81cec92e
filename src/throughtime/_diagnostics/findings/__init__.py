"""One file per kind of fault. Every subclass of ``Check`` defined in this folder is found and run."""
