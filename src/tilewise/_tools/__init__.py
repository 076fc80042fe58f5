"""The `tilewise` command. Nothing that computes attention imports from here."""
