"""A user's score and mask functions: traced to a program, which torch evaluates or Triton compiles."""
