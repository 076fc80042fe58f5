"""The command line. A command imports Triton and matplotlib only when it runs, so that `--help` needs neither."""
